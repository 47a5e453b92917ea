"""The module that maps feature vectors to predictions: a kernel, a head and a novelty detector."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.config.classifier import ClassifierSettings
from subcat_torch.config.model import ModelSettings
from subcat_torch.errors import InputError
from subcat_torch.heads.head import Head, KernelValues, SvmHead
from subcat_torch.heads.kernels import FEATURE_PREFIX, WeightedKernelSum
from subcat_torch.heads.latent_svm import LatentSvmHead
from subcat_torch.heads.module import FixedDtypeModule
from subcat_torch.heads.novelty import NoveltyDetector, mask_same_group
from subcat_torch.heads.prediction import NEIGHBOR_COUNT, Prediction
from subcat_torch.heads.subcategory import SubcategoryFusionHead
from subcat_torch.heads.training_kernel import build_training_kernel
from subcat_torch.ops.gram import Products
from subcat_torch.ops.groups import PADDING

HEAD_CLASSES: dict[str, type[Head]] = {
    "svm": SvmHead,
    "latent_svm": LatentSvmHead,
    "subcategory": SubcategoryFusionHead,
}
BLOCK_ROWS = 1024


class VectorClassifier(FixedDtypeModule):
    """Classifies images from their feature vectors. Create one with `fit` or `from_state_dict`.

    `.to(device)` moves it, but casts such as `.half()` leave its dtypes unchanged.

    Args:
        kernel: The fitted kernel, which holds the vectors of the N training images.
        head: The fitted head.
        novelty: The novelty detector, if the training set allows one.
        sources: (N,) index of each training image's upright original.
        landmark_indices: (L,) indices of the landmarks. It is stored as None if every image is one.
    """

    sources: Tensor
    landmark_indices: Tensor | None

    def __init__(
        self,
        kernel: WeightedKernelSum,
        head: Head,
        novelty: NoveltyDetector | None,
        sources: Tensor,
        landmark_indices: Tensor | None = None,
    ):
        super().__init__()
        self.kernel, self.head, self.novelty = kernel, head, novelty
        self.register_buffer("sources", sources)
        if landmark_indices is not None and len(landmark_indices) == len(sources):
            landmark_indices = None  # avoids gathering all columns on every call
        self.register_buffer("landmark_indices", landmark_indices)

    @classmethod
    def fit(
        cls,
        kernel: WeightedKernelSum,
        labels: NDArray[np.int64],
        settings: ClassifierSettings,
        *,
        groups: NDArray[np.int64] | None = None,
        sources: NDArray[np.int64] | None = None,
        copy_ridge: float = 0.0,
        extra_labels: NDArray[np.bool_] | None = None,
        validation: NDArray[np.bool_] | None = None,
        seed: int = 0,
        use_fused_kernels: bool = True,
        with_novelty: bool = True,
        grams: Mapping[str, Tensor] | None = None,
    ) -> tuple[Self, tuple[Tensor, Prediction]]:
        """Fit to N training images: the upright ones, followed by any rotated copies.

        Args:
            kernel: The kernel with the training vectors. It is fitted in place.
            labels: (N,) class indices, from 0 without gaps.
            settings: The classifier's settings.
            groups: (N,) group indices. Cross-validation keeps each group in one fold. By default
                every image is a separate group.
            sources: (N,) index of each image's upright original. By default all are upright.
            copy_ridge: Added to the Gram matrix's diagonal at the rotated copies.
            extra_labels: (N, classes) mask of the additional classes that apply to each image.
            validation: (N,) mask of the images on which C is selected. Without any, C is selected
                by cross-validation, as the fusion weight always is.
            seed: The seed of the folds, the landmarks and the clustering.
            use_fused_kernels: Use the QP solver's Numba or Triton kernel.
            with_novelty: Fit a novelty detector if `kernel` has a sum named "novelty".
            grams: As in `build_training_kernel`. They are modified.

        Returns:
            The classifier, and a pair: the indices of the upright images that cross-validation
            held out with their entire group, and their held-out predictions.
        """
        groups = np.arange(len(labels)) if groups is None else groups
        sources = np.arange(len(labels)) if sources is None else sources
        upright_count = int(sources.max()) + 1
        training_kernel = build_training_kernel(
            kernel, labels, settings.landmarks, seed, copy_ridge, upright_count, grams
        )
        head, indices, held_out = HEAD_CLASSES[settings.kind].fit(
            training_kernel,
            labels,
            settings,
            groups=groups,
            extra_labels=extra_labels,
            validation=validation,
            seed=seed,
            use_fused_kernels=use_fused_kernels,
        )
        landmarks, novelty_gram = training_kernel.landmark_indices, training_kernel.novelty_gram
        source_indices = torch.as_tensor(sources.copy(), device=kernel.device)
        classifier = cls(kernel, head, None, source_indices, landmarks)

        upright = slice(int((indices < upright_count).sum()))  # the indices are ascending
        indices, held_out = indices[upright], held_out.select(upright)
        group_ids = torch.as_tensor(groups, device=kernel.device)
        neighbors = [
            classifier._find_neighbors(mask_same_group(training_kernel.gram, rows, group_ids))
            for rows in indices.split(BLOCK_ROWS)
        ]
        del training_kernel  # frees the N × N matrix before the novelty fit
        if with_novelty and novelty_gram is not None:
            rows = landmarks.cpu().numpy()
            classifier.novelty = NoveltyDetector.fit(
                novelty_gram, labels[rows], groups[rows], int((rows < upright_count).sum())
            )
        return classifier, (indices, held_out._replace(neighbor_indices=torch.cat(neighbors)))

    @classmethod
    def from_state_dict(
        cls,
        state: Mapping[str, Tensor],
        settings: ModelSettings,
        class_count: int,
        novelty_features: Sequence[str] = (),
    ) -> Self:
        """Rebuild a classifier on the tensors of `state`, which are not copied.

        Args:
            state: A classifier's `state_dict()`. Without "sources", every image is assumed to have
                all of the orientations in `settings`.
            settings: The settings of the model that the classifier was fitted for.
            class_count: The number of classes.
            novelty_features: As in `WeightedKernelSum.from_settings`.

        Raises:
            KeyError: If `state` lacks a required tensor.
        """
        prefixes = {n: f"kernel.kernels.{FEATURE_PREFIX}{n}." for n in settings.active_features}
        vectors = {name: state[f"{prefix}vectors"] for name, prefix in prefixes.items()}
        kernel = WeightedKernelSum.from_settings(settings, vectors, novelty_features)
        for name, prefix in prefixes.items():
            kernel.get_kernel(name).load_fitted_state(state, prefix)
        head = HEAD_CLASSES[settings.classifier.kind].from_state_dict(
            state, settings.classifier, class_count, "head."
        )
        novelty = None
        if any(key.startswith("novelty.") for key in state):
            novelty = NoveltyDetector.from_state_dict(state, "novelty.")
        if (sources := state.get("sources")) is None:
            image_count = len(next(iter(vectors.values())))
            upright_count = image_count // settings.orientation_count
            sources = torch.arange(image_count, device=kernel.device) % upright_count
        return cls(kernel, head, novelty, sources, state.get("landmark_indices"))

    @property
    def class_count(self) -> int:
        """The number of classes."""
        return self.head.class_count

    @property
    def penalty(self) -> float:
        """The selected C."""
        return float(self.head.penalty)

    @property
    def fusion_weight(self) -> float | None:
        """The selected weight of Eq. 7's subcategory term, or None for a head without one."""
        return self.head.get_fusion_weight()

    def forward(self, vectors: Mapping[str, Tensor], exact: bool = True) -> Prediction:
        """Predict T images.

        Args:
            vectors: Each feature's vectors (T, D), of any floating dtype.
            exact: Multiply in float64 throughout, so that the rounding error of an image does not
                depend on the rest of the batch. Compiled and exported code always does.
        """
        products = self.kernel(vectors, exact)
        return self._complete_prediction(self.head(self._select_head_inputs(products)), products)

    def compute_probabilities(self, vectors: Mapping[str, Tensor]) -> Tensor:
        """Return only the `probabilities` (T, classes) of `forward`, which takes less time."""
        return self.head(self._select_head_inputs(self.kernel(vectors, exact=True))).probabilities

    def ablate(
        self, vectors: Mapping[str, Tensor], exact: bool = False
    ) -> tuple[Prediction, dict[str, Tensor]]:
        """Return `forward`'s result, and the scores (T, classes) of each variant of the head.

        The variants are "svm", those of Song's Fig. 5 for the subcategory head, and "fused".
        """
        products = self.kernel(vectors, exact)
        prediction, variants = self.head.ablate(self._select_head_inputs(products))
        return self._complete_prediction(prediction, products), variants

    def get_novelty_threshold(self, rate: float) -> float:
        """Return the novelty that the fraction `rate` of images of the training classes exceeds.

        Raises:
            InputError: If there is no novelty detector, or too few images calibrated it.
        """
        if "novelty" not in self.kernel.weights:
            raise InputError("Novelty needs a feature without a codebook, such as lbp or deep.")
        if self.novelty is None:
            raise InputError(
                "Novelty is not calibrated for this model. Fit it again, with at least 2 images of"
                " different specimens in one class."
            )
        count, min_count = len(self.novelty.reference_scores), math.ceil(1 / rate) - 1
        if count < min_count:
            raise InputError(
                f"An unknown rate of {rate:g} requires at least {min_count} calibration images, got"
                f" {count}. Use a rate of at least {math.ceil(1e6 / (count + 1)) / 1e6:g}, or fit"
                " on more images of classes with several specimens."
            )
        return 1 - rate

    def _select_landmarks(self, cross: Tensor) -> Tensor:
        return cross if self.landmark_indices is None else cross[:, self.landmark_indices]

    def _select_head_inputs(self, products: Mapping[str, Products]) -> KernelValues:
        cross, norms = products.get("subcategories", products["all"])
        return KernelValues(products["all"][0], self._select_landmarks(cross), norms)

    def _complete_prediction(
        self, prediction: Prediction, products: Mapping[str, Products]
    ) -> Prediction:
        novelty = prediction.novelty
        if self.novelty is not None:
            novelty = self.novelty(self._select_landmarks(products["novelty"][0]))
        neighbors = self._find_neighbors(products["all"][0].detach())
        return prediction._replace(novelty=novelty, neighbor_indices=neighbors)

    def _find_neighbors(self, cross: Tensor) -> Tensor:
        """Rank the upright images by their largest kernel value over their rotated copies.

        All vectors have the same norm, so the largest values belong to the nearest images.
        """
        if cross.is_cpu and not torch.compiler.is_compiling():
            start = int(self.sources.max()) + 1
            initial = cross[:, :start]
        else:  # without reading the upright count from the device
            start, initial = 0, torch.full_like(cross, -torch.inf)
        sources = self.sources[start:].expand(cross.shape[0], -1)
        upright = initial.scatter_reduce(1, sources, cross[:, start:], "amax")
        values, indices = F.pad(upright, (0, NEIGHBOR_COUNT), value=-torch.inf).topk(NEIGHBOR_COUNT)
        return indices.masked_fill(values.isinf(), PADDING)
