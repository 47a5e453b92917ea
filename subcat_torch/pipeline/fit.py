"""The one fit driver: from training sets to models."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.cache.keys import compute_cache_key
from subcat_torch.cache.store import CacheNamespace
from subcat_torch.config.compose import compose_settings, load_dataset_preset
from subcat_torch.config.dataset import DatasetSettings
from subcat_torch.config.features import AttributeFeature
from subcat_torch.config.model import ModelSettings
from subcat_torch.data.image import ImageRecord
from subcat_torch.data.layouts import read_dataset
from subcat_torch.errors import InputError
from subcat_torch.features.extractor import VECTOR_DTYPE
from subcat_torch.heads.classifier import VectorClassifier
from subcat_torch.heads.kernels import WeightedKernelSum
from subcat_torch.heads.training_kernel import check_size
from subcat_torch.model.attribute_feature import (
    AttributeExtractor,
    Extractor,
    compute_primal_weights,
)
from subcat_torch.model.factory import (
    CustomModules,
    State,
    build_detail_extractor,
    build_extractor,
    build_local_model,
)
from subcat_torch.model.texture_model import TextureModel, build_quantizers
from subcat_torch.ops.device import upload
from subcat_torch.ops.knn import import_faiss
from subcat_torch.pipeline.codebooks import convert_to_entry, convert_to_state, fit_codebooks
from subcat_torch.pipeline.results import FitResult
from subcat_torch.pipeline.rotations import select_copies
from subcat_torch.pipeline.training_set import (
    TrainingSet,
    get_extra_label_mask,
    list_examples,
    scan_for_model,
)
from subcat_torch.pipeline.vector_store import VectorStore, check_unseen_by_attributes
from subcat_torch.utils.runtime import Runtime
from subcat_torch.utils.tensors import add_key_prefix, pack_digests, select_by_prefix


class FitDriver:
    """Fits one model per training set, sharing all the work that does not depend on the set.

    The steps are `fit_codebooks`, `extract` and `fit_model`; `index` always selects a training set.
    The constructor loads the backbones, so that invalid settings fail before the long work.

    Args:
        settings: The model's settings.
        training_sets: For example, one per split.
        store: Holds the vectors, and supplies the runtime.
        modules: The caller's descriptor and backbone, if the settings refer to any.
        pixel_count: The image size that decides on the full-resolution feature. By default, the
            largest of the sets' medians.

    Attributes:
        settings: With the full-resolution feature, if the images call for it.
        shared_extractors: The features without a codebook, which all sets share.
    """

    def __init__(
        self,
        settings: ModelSettings,
        training_sets: Sequence[TrainingSet],
        store: VectorStore,
        modules: CustomModules | None = None,
        pixel_count: float | None = None,
    ):
        pixel_count = pixel_count or max(training.pixel_count for training in training_sets)
        self.settings = settings = settings.add_detail_feature(pixel_count)
        self.training_sets, self.store, self._modules = training_sets, store, modules or {}
        check_image_count(settings, store.runtime, max(len(s.examples) for s in training_sets))
        if getattr(settings.classifier, "neighbors", None) == "faiss":
            import_faiss()
        features = settings.active_features
        self.shared_extractors: dict[str, Extractor] = {}
        for name in settings.codebook_free_features:
            self.shared_extractors[name] = self._build_shared_extractor(features[name])
        self.codebook_features = {name: f for name, f in features.items() if f.has_codebook}
        self._local_models = {
            name: build_local_model(feature, store.runtime, self._modules)
            for name, feature in self.codebook_features.items()
        }
        self._extractors: dict[int, dict[str, Extractor]] = {}

    def fit_codebooks(self, indices: Iterable[int]) -> list[dict[str, State]]:
        """Fit the codebooks of these training sets in one pass, and return their states."""
        indices = list(indices)
        image_sets = [self.training_sets[index].list_images() for index in indices]
        codebooks = fit_codebooks(
            self.codebook_features, self._local_models, image_sets, self.settings.seed, self.store
        )
        for index, states in zip(indices, codebooks, strict=True):
            self.set_codebooks(index, states)
        return codebooks

    def set_codebooks(self, index: int, states: Mapping[str, State]) -> None:
        """Use existing codebooks, which must not have seen the model's test images."""
        extractors = self.shared_extractors | {
            name: build_extractor(
                feature, self._local_models[name], states[name], self.store.runtime
            )
            for name, feature in self.codebook_features.items()
        }
        self._extractors[index] = {name: extractors[name] for name in self.settings.active_features}

    def get_extractors(self, index: int) -> dict[str, Extractor]:
        """Return a training set's extractors by feature name, once its codebooks are fitted."""
        return self._extractors[index]

    def list_extractors(self, indices: Iterable[int]) -> list[Extractor]:
        """Return the distinct extractors of these training sets."""
        return list(dict.fromkeys(e for index in indices for e in self._extractors[index].values()))

    def extract(self, indices: Sequence[int], test_images: Iterable[ImageRecord] = ()) -> None:
        """Encode these sets' images and `test_images` in one pass, then release the pixels."""
        images = [image for index in indices for image in self.training_sets[index].list_images()]
        self.store.fill(self.list_extractors(indices), [*images, *test_images])
        for training in self.training_sets:
            training.scan.release_pixels()

    def fit_model(
        self,
        index: int,
        vectors: Mapping[str, Tensor] | None = None,
        training: TrainingSet | None = None,
        with_novelty: bool = True,
        quantize: bool = True,
    ) -> FitResult:
        """Fit the kernel and the head.

        Args:
            index: Selects the extractors.
            vectors: Each feature's vectors of `training.list_images()`; by default, the store's.
            training: The images to fit the head on; by default, the training set `index`.
            with_novelty: Whether to fit the novelty detector.
            quantize: Whether to apply `codebook.stored_bits`, which only a model file needs.

        Returns:
            The model, and its predictions for held-out training images.
        """
        settings, extractors = self.settings, self._extractors[index]
        training = training or self.training_sets[index]
        vectors = vectors or self.store.get(extractors, training.list_images())
        for name, feature in settings.active_features.items():
            if feature.uses_custom_module and not vectors[name].isfinite().all():
                raise InputError(
                    f"features.{name}: expected finite outputs of the module, got NaN."
                )
        classes, labels = np.unique(training.labels, return_inverse=True)
        quantizers = build_quantizers(settings, extractors) if quantize else {}
        kernel = self._build_kernel(
            {n: quantizers[n].quantize(v) if n in quantizers else v for n, v in vectors.items()}
        )
        del vectors
        sources, copy_ridge, grams = self._select_rotations(kernel, training, labels)
        is_validation = np.array([image.path in training.validation for image in training.images])
        classifier, (held_out_indices, held_out) = VectorClassifier.fit(
            kernel,
            labels[sources],
            settings.classifier,
            groups=training.groups[sources],
            sources=sources,
            copy_ridge=copy_ridge,
            extra_labels=get_extra_label_mask(training.examples, classes.tolist())[sources],
            validation=is_validation[sources],
            seed=settings.seed,
            use_fused_kernels=self.store.runtime.fused,
            with_novelty=with_novelty,
            grams=grams,
        )
        if quantizers:
            classifier.head.reduce_precision()
        model = TextureModel(
            settings,
            classes,
            extractors,
            classifier,
            training.ranges,
            pack_digests([training.examples[source].image.digest for source in sources]),
            torch.from_numpy(labels[sources]),
            torch.from_numpy(training.stack_hashes()),
        )
        return FitResult(model, (held_out_indices.cpu().numpy(), held_out.numpy()))

    def _build_kernel(self, vectors: Mapping[str, Tensor]) -> WeightedKernelSum:
        settings = self.settings
        return WeightedKernelSum.from_settings(settings, vectors, settings.codebook_free_features)

    def _select_rotations(
        self, kernel: WeightedKernelSum, training: TrainingSet, labels: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], float, dict[str, Tensor]]:
        """Remove the rotated copies that `orientations=auto` excludes from `kernel`.

        Returns:
            Each remaining row's upright image, the copies' ridge, and the Gram matrices if the
            kernel has been fitted. It is then fitted on all candidate copies.
        """
        rotations, landmark_count = training.list_rotations(), self.settings.classifier.landmarks
        if self.settings.orientations != "auto":
            return rotations.sources, 0.0, {}
        row_count = len(rotations.sources)
        grams = kernel.fit() if row_count <= (landmark_count or row_count) else {}

        def compute_gram(rows: NDArray[np.int64]) -> Tensor:
            indices = upload(rows, kernel.device)
            if not grams:
                return self._build_kernel(kernel.vectors).fit(indices)["all"]
            gram = grams["all"]
            return gram if len(rows) == row_count else gram[indices[:, None], indices]

        mask, ridge = select_copies(rotations, labels, training.groups, compute_gram)
        if not mask.all():
            grams = kernel.select_images(upload(np.flatnonzero(mask), kernel.device), grams)
        return rotations.sources[mask], ridge, grams

    def _build_shared_extractor(self, feature: Any) -> Extractor:
        if detail := feature.detail:
            return build_detail_extractor(self.shared_extractors[detail.source], detail.side)
        if isinstance(feature, AttributeFeature):
            return self._fit_attribute_feature(feature)
        local_model = build_local_model(feature, self.store.runtime, self._modules)
        return build_extractor(feature, local_model, {}, self.store.runtime)

    def _fit_attribute_feature(self, feature: AttributeFeature) -> AttributeExtractor:
        """Fit linear one-vs-rest SVMs on the attributes' dataset, unless the cache has them."""
        store, seed = self.store, self.settings.seed
        parts = {n: f.model_copy(update={"kernel": "linear"}) for n, f in feature.features.items()}
        overrides = {"classifier": "one_vs_rest", "orientations": 1, "detail_weight": 0}
        overrides |= {"seed": seed, "max_pixels": feature.max_pixels}
        settings = compose_settings(overrides).model_copy(update={"features": parts})
        dataset = load_dataset_preset(feature.dataset, feature.root)
        source = load_training_set(dataset, settings, store.runtime)
        digests = [image.digest for image in source.images]
        for training in self.training_sets:
            check_unseen_by_attributes(set(digests), training.images)
        driver = FitDriver(settings, [source], store, self._modules)
        driver.fit_codebooks([0])
        extractors: Any = driver.get_extractors(0)

        def fit_svms(_: str) -> dict[str, NDArray]:
            driver.extract([0])
            classifier = driver.fit_model(0, with_novelty=False, quantize=False).model.classifier
            weights, bias = compute_primal_weights(classifier, settings.weights)
            return convert_to_entry({"bias": bias} | add_key_prefix("weights", weights))

        examples = [(e.image.key, e.label, e.extra_labels) for e in source.examples]
        extractor_keys = list(map(store.get_key, extractors.values()))
        inputs = extractor_keys, settings.weights, settings.classifier.model_dump(), seed, examples
        key = compute_cache_key(store.runtime, *inputs)
        entries = CacheNamespace("attributes").get_or_compute(
            [key], fit_svms, "Attributes", "model"
        )
        source.scan.release_pixels()
        svms = convert_to_state(entries[key])
        weights = select_by_prefix("weights", svms)
        extractor = AttributeExtractor(extractors, weights, svms["bias"], pack_digests(digests))
        return extractor.to(store.runtime.device)


def fit_single_model(
    settings: ModelSettings,
    training: TrainingSet,
    runtime: Runtime,
    modules: CustomModules | None = None,
) -> TextureModel:
    """Run every step of `FitDriver` for one training set."""
    with VectorStore(runtime) as store:
        driver = FitDriver(settings, [training], store, modules)
        driver.fit_codebooks([0])
        driver.extract([0])
        return driver.fit_model(0).model


def fit_on_dataset(
    settings: ModelSettings, dataset: DatasetSettings, runtime: Runtime
) -> TextureModel:
    """Fit a model on all of a dataset's images, for use on other images."""
    return fit_single_model(settings, load_training_set(dataset, settings, runtime), runtime)


def load_training_set(
    dataset: DatasetSettings, settings: ModelSettings, runtime: Runtime
) -> TrainingSet:
    """Read and scan all of a dataset's images."""
    labeled = read_dataset(dataset)
    scan = scan_for_model(labeled.paths, settings, device=runtime.device)
    return TrainingSet.from_examples(list(list_examples(labeled, scan).values()), scan, settings)


def check_image_count(settings: ModelSettings, runtime: Runtime, image_count: int) -> None:
    """Raise InputError if `image_count` training images exceed the limit or the memory."""
    codebooks = (f.codebook for f in settings.active_features.values() if f.kind == "fisher")
    length = sum(2 * c.components * c.dimensions for c in codebooks)  # other features add little
    row_count = image_count * settings.orientation_count
    check_size(row_count, length * VECTOR_DTYPE.itemsize, settings.classifier, runtime.device)
