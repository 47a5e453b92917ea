"""The interface of all heads, their shared fitting and calibration, and the plain SVM head.

A head converts kernel values to a `Prediction`. Every head has a multiclass SVM. A new head
subclasses `Head`, implements `_fit_components`, `_load_components` and `_create_scorer`, and is
listed in `heads.classifier.HEAD_CLASSES`. model/factory.py lists what else it needs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.config.classifier import ClassifierSettings
from subcat_torch.evaluation.splits import NEVER_HELD_OUT, assign_grouped_folds
from subcat_torch.heads.calibration import compute_probabilities, fit_sharpness
from subcat_torch.heads.module import FixedDtypeModule
from subcat_torch.heads.multiclass import compute_class_scores, fit_multiclass, normalize_scores
from subcat_torch.heads.prediction import NEIGHBOR_COUNT, Prediction
from subcat_torch.heads.svm import BinarySvms
from subcat_torch.heads.training_kernel import TrainingKernel
from subcat_torch.ops.device import upload
from subcat_torch.ops.gram import requires_portable_path
from subcat_torch.ops.groups import PADDING
from subcat_torch.ops.memory import compute_cpu_cache_length
from subcat_torch.utils.threads import parallel_map

MIN_BLOCK_ROWS = 32  # amortizes the fixed cost of a block
# Keys of the scores: the multiclass SVM's before and after normalization, and the head's.
UNNORMALIZED_KEY, SVM_KEY, FINAL_KEY = "unnormalized", "svm", "fused"


class KernelValues(NamedTuple):
    """A head's inputs for T queries, N training images and L landmarks, as float64."""

    cross: Tensor  # (T, N): K(query, training)
    landmark_cross: Tensor  # (T, L): K(query, landmark), in the subcategories' kernel
    query_norms: Tensor  # (T,): K(query, query), in the subcategories' kernel


class FitContext(NamedTuple):
    """What a head fits its components to, after the multiclass SVM."""

    kernel: TrainingKernel
    labels: Tensor  # (N,)
    folds: Tensor  # (N,), negative for an image that is never held out
    fold_count: int
    penalty: float  # the selected C
    seed: int
    use_fused_kernels: bool


# Maps the multiclass SVM's probabilities (T, classes) and the kernel values to scores
# (T, classes): the head's under FINAL_KEY, and those of any ablations under other keys.
Scorer = Callable[[Tensor, KernelValues], dict[str, Tensor]]


class Head(FixedDtypeModule, ABC):
    """A calibrated classifier over kernel values.

    Args:
        settings: The classifier's settings, which may list several candidates for C.
        class_count: The number of classes.
        multiclass: The binary SVMs of the multiclass SVM.
        penalty: The selected C, as a float64 scalar.
        sharpness: The calibration of the scores, as a float64 scalar.
    """

    penalty: Tensor
    sharpness: Tensor

    def __init__(
        self,
        settings: ClassifierSettings,
        class_count: int,
        multiclass: BinarySvms,
        penalty: Tensor,
        sharpness: Tensor,
    ):
        super().__init__()
        self.settings, self.class_count, self.multiclass = settings, class_count, multiclass
        self.register_buffer("penalty", penalty)
        self.register_buffer("sharpness", sharpness)

    @classmethod
    def fit(
        cls,
        kernel: TrainingKernel,
        labels: NDArray[np.int64],
        settings: ClassifierSettings,
        *,
        groups: NDArray[np.int64],
        extra_labels: NDArray[np.bool_] | None = None,
        validation: NDArray[np.bool_] | None = None,
        seed: int = 0,
        use_fused_kernels: bool = True,
    ) -> tuple[Self, Tensor, Prediction]:
        """Fit the head, and calibrate it by cross-validation. See `VectorClassifier.fit`.

        Returns:
            The head, the indices of the landmarks that were held out together with their group,
            and their held-out predictions.
        """
        class_count, device = int(labels.max()) + 1, kernel.gram.device
        folds, is_independent, targets = (
            torch.as_tensor(array, device=device)
            for array in (*_assign_calibration_folds(labels, groups, settings.folds, seed), labels)
        )
        penalty, svms, fold_svms = fit_multiclass(
            kernel, targets, folds, settings, use_fused_kernels, extra_labels, validation
        )
        context = FitContext(
            kernel, targets, folds, len(fold_svms), penalty, seed, use_fused_kernels
        )
        scalars = svms.biases.new_full((), penalty), svms.biases.new_ones(())
        head, *fold_heads = (
            cls(settings, class_count, multiclass, *scalars, **components)
            for multiclass, components in zip(
                [svms, *fold_svms], cls._fit_components(context, settings), strict=True
            )
        )

        landmarks, landmark_gram = kernel.landmark_indices, kernel.landmark_gram
        folds, is_independent = folds[landmarks], is_independent[landmarks]
        keys = UNNORMALIZED_KEY, SVM_KEY, FINAL_KEY
        stacked = landmark_gram.new_zeros(len(keys), len(landmarks), class_count)
        for fold, fold_head in enumerate(fold_heads):
            rows = (is_independent & (folds == fold)).nonzero()[:, 0]
            if len(rows):
                cross = kernel.gram[landmarks[rows]].double()
                landmark_cross = cross if landmark_gram is kernel.gram else landmark_gram[rows]
                values = KernelValues(cross, landmark_cross, landmark_gram.diagonal()[rows])
                scores = fold_head._compute_scores(values, is_held_out=folds == fold)
                stacked[:, rows] = torch.stack([scores[key] for key in keys])
        indices = landmarks[is_independent]
        host_indices = indices.cpu().numpy()
        scores = dict(zip(keys, stacked[:, is_independent], strict=True))
        return head, indices, head._calibrate(scores, labels[host_indices], groups[host_indices])

    @classmethod
    def from_state_dict(
        cls,
        state: Mapping[str, Tensor],
        settings: ClassifierSettings,
        class_count: int,
        prefix: str = "",
    ) -> Self:
        """Rebuild the head from the entries of `state` whose keys start with `prefix`.

        A selected value may be absent from `state` if `settings` has only one candidate for it.
        """
        multiclass = BinarySvms.from_state_dict(state, f"{prefix}multiclass.")
        sharpness = state[f"{prefix}sharpness"]
        penalty = load_selected_value(state, f"{prefix}penalty", settings.penalties)
        components = cls._load_components(state, settings, prefix)
        return cls(settings, class_count, multiclass, penalty, sharpness, **components)

    def forward(self, values: KernelValues) -> Prediction:
        """Predict T queries. `novelty` is NaN and `neighbor_indices` is padding."""
        return self._build_prediction(self._compute_scores(values))

    def ablate(self, values: KernelValues) -> tuple[Prediction, dict[str, Tensor]]:
        """Return `forward`'s result, and scores (T, classes) by variant.

        The variants are "svm", the head's ablations if it has any, and "fused" for the full head.
        """
        scores = self._compute_scores(values, with_ablations=True)
        variants = {key: value for key, value in scores.items() if key != UNNORMALIZED_KEY}
        return self._build_prediction(scores), variants

    def get_fusion_weight(self) -> float | None:
        """Return the selected weight of Eq. 7's subcategory term, or None if there is no term."""
        return None

    def reduce_precision(self) -> None:
        """Round any large buffers, by much less than the error of quantized training vectors."""

    @classmethod
    @abstractmethod
    def _fit_components(cls, context: FitContext, settings: Any) -> list[dict[str, Any]]:
        """Return the constructor's additional arguments: for all images, then without each fold."""

    @classmethod
    @abstractmethod
    def _load_components(
        cls, state: Mapping[str, Tensor], settings: Any, prefix: str
    ) -> dict[str, Any]:
        """Return the constructor's additional arguments from a state dict."""

    @abstractmethod
    def _create_scorer(self, is_held_out: Tensor | None, with_ablations: bool) -> Scorer:
        """Return a thread-safe scorer that ignores the landmarks marked in `is_held_out` (L,)."""

    def _count_values_per_query(self) -> int:
        """Return the number of float64 temporaries, which determines the block size."""
        return self.class_count**2

    def _select_parameters(
        self, svm_scores: Tensor, scores: Tensor, labels: NDArray, groups: NDArray
    ) -> Tensor:
        """Set any parameters that depend on held-out `scores`, and return the resulting scores."""
        return scores

    def _calibrate(
        self, scores: dict[str, Tensor], labels: NDArray[np.int64], groups: NDArray
    ) -> Prediction:
        """Fit the remaining parameters to held-out `scores`, and return those as a prediction."""
        groups = np.unique(groups, return_inverse=True)[1]
        final_scores = self._select_parameters(scores[SVM_KEY], scores[FINAL_KEY], labels, groups)
        # Views and rotated copies of one specimen are one sample.
        samples = np.unique(groups * self.class_count + labels, return_inverse=True)[1]
        sample_weights = 1 / np.bincount(samples)[samples]
        device = final_scores.device
        self.sharpness = fit_sharpness(
            final_scores, upload(labels, device), upload(sample_weights, device)
        )
        return self._build_prediction(scores | {FINAL_KEY: final_scores})

    def _compute_scores(
        self, values: KernelValues, is_held_out: Tensor | None = None, with_ablations: bool = False
    ) -> dict[str, Tensor]:
        scorer = self._create_scorer(is_held_out, with_ablations)

        def score_block(block: KernelValues) -> dict[str, Tensor]:
            unnormalized = compute_class_scores(
                self.multiclass, block.cross, self.class_count, self.settings.multiclass
            )
            svm_scores = normalize_scores(unnormalized)
            return {UNNORMALIZED_KEY: unnormalized, SVM_KEY: svm_scores} | scorer(svm_scores, block)

        if requires_portable_path(*values):
            return score_block(values)
        row_count = compute_cpu_cache_length(
            values.cross.device, 8 * self._count_values_per_query()
        )
        fields = (field.split(max(MIN_BLOCK_ROWS, row_count)) for field in values)
        blocks = [KernelValues(*block) for block in zip(*fields, strict=True)]
        results = list((parallel_map if values.cross.is_cpu else map)(score_block, blocks))
        return {key: torch.cat([result[key] for result in results]) for key in results[0]}

    def _compute_presence(self, unnormalized: Tensor, probabilities: Tensor) -> Tensor:
        return probabilities

    def _build_prediction(self, scores: Mapping[str, Tensor]) -> Prediction:
        probabilities = compute_probabilities(scores[FINAL_KEY], self.sharpness)
        labels = probabilities.argmax(1)
        return Prediction(
            labels=labels,
            probabilities=probabilities,
            scores=scores[FINAL_KEY],
            svm_scores=scores[SVM_KEY],
            presence=self._compute_presence(scores[UNNORMALIZED_KEY], probabilities),
            novelty=probabilities.new_full(labels.shape, torch.nan),
            neighbor_indices=labels.new_full((labels.shape[0], NEIGHBOR_COUNT), PADDING),
        )


class SvmHead(Head):
    """The multiclass SVM alone."""

    @classmethod
    def _fit_components(cls, context: FitContext, settings: Any) -> list[dict[str, Any]]:
        return [{}] * (1 + context.fold_count)

    @classmethod
    def _load_components(
        cls, state: Mapping[str, Tensor], settings: Any, prefix: str
    ) -> dict[str, Any]:
        return {}

    def _create_scorer(self, is_held_out: Tensor | None, with_ablations: bool) -> Scorer:
        return lambda svm_scores, _: {FINAL_KEY: svm_scores}

    def _compute_presence(self, unnormalized: Tensor, probabilities: Tensor) -> Tensor:
        return unnormalized if self.settings.multiclass == "one_vs_rest" else probabilities


def load_selected_value(
    state: Mapping[str, Tensor], key: str, candidates: tuple[float, ...]
) -> Tensor:
    """Return `state[key]`, or the only one of `candidates` if the key is absent."""
    if key in state or len(candidates) > 1:
        return state[key]
    device = next(iter(state.values())).device
    return torch.full((), candidates[0], dtype=torch.float64, device=device)


def _assign_calibration_folds(
    labels: NDArray[np.int64], groups: NDArray, fold_count: int, seed: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return each image's fold, and whether that fold contains its entire group.

    A class with one group is divided image by image, as in LIBSVM. That suffices for Platt
    scaling, but its near-perfect scores do not predict those of another group.
    """
    image_folds = assign_grouped_folds(labels, np.arange(len(labels)), fold_count, seed)
    group_folds = assign_grouped_folds(labels, groups, fold_count, seed)
    is_independent = group_folds != NEVER_HELD_OUT
    return np.where(is_independent, group_folds, image_folds), is_independent
