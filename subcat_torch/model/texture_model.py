"""The whole model as one module: feature extractors, a kernel and a head."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from subcat_torch.config.model import ModelSettings
from subcat_torch.features.extractor import quantize_vectors
from subcat_torch.heads.classifier import VectorClassifier
from subcat_torch.heads.kernels import FEATURE_PREFIX
from subcat_torch.heads.prediction import Prediction
from subcat_torch.model.attribute_feature import Extractor, list_image_extractors
from subcat_torch.ops.image_batch import ImageBatch, ImageInput, as_image_batch
from subcat_torch.ops.quantization import BlockQuantizer
from subcat_torch.ops.resize import build_mosaic, limit_pixel_count
from subcat_torch.utils.tensors import unpack_digests


class TextureModel(nn.Module):
    """A fitted texture classifier on tensors. `TextureClassifier.model_` is one.

    Args:
        settings: The settings that it was fitted with.
        classes: The label of each class index.
        extractors: One module for each of the active features, by name.
        classifier: The kernel and head over their vectors.
        ranges: The black and white values of images deeper than 8 bits, by sample type.
        digests: The SHA-256 (N, 32) of the training images, rotated copies last.
        labels: Their class indices (N,).
        hashes: The perceptual hashes (distinct images, 128), which formats before 4 lack.

    Attributes:
        origin: The dataset and split that it was fitted on, if any.
        with_backbone: Whether its model file holds the backbones' weights.

    Shape:
        Input: RGB or gray images, as a tensor (B, 1 or 3, H, W) or a list of (1 or 3, H, W) of any
        sizes. Pixels are uint8, or floats in [0, 1].
        Output: A `Prediction` of tensors with B rows, whose `labels` are indices into `classes`.
    """

    digests: Tensor
    labels: Tensor
    hashes: Tensor | None

    def __init__(
        self,
        settings: ModelSettings,
        classes: NDArray,
        extractors: Mapping[str, Extractor],
        classifier: VectorClassifier,
        ranges: Mapping[str, tuple[float, float]],
        digests: Tensor,
        labels: Tensor,
        hashes: Tensor | None,
    ):
        super().__init__()
        self.settings, self.classes, self.ranges = settings, classes, ranges
        self.origin: Mapping[str, Any] = {}
        self.with_backbone = False
        self.features = nn.ModuleDict({FEATURE_PREFIX + n: extractors[n] for n in settings.weights})
        self.classifier = classifier
        self.mosaic_side = get_mosaic_side(extractors.values())
        self.feature_weights, self.max_pixels = settings.weights, settings.max_pixels
        for name, value in ("digests", digests), ("labels", labels), ("hashes", hashes):
            self.register_buffer(name, None if value is None else value.to(self.device))
        self.eval()

    @property
    def extractors(self) -> dict[str, Extractor]:
        """The module of each active feature, by name."""
        modules: Any = self.features.values()
        return dict(zip(self.feature_weights, modules, strict=True))

    @property
    def device(self) -> torch.device:
        """The device of its tensors."""
        return self.classifier.sources.device

    @property
    def training_digests(self) -> list[str]:
        """The hexadecimal SHA-256 of each training image."""
        return unpack_digests(self.digests)

    @property
    def training_labels(self) -> NDArray:
        """The class index of each training image."""
        return self.labels.cpu().numpy()

    @property
    def training_hashes(self) -> NDArray | None:
        """The perceptual hashes of the distinct training images."""
        return None if self.hashes is None else self.hashes.cpu().numpy()

    @property
    def upright_count(self) -> int:
        """The number of training images that are not rotated copies."""
        return int(self.classifier.sources.max()) + 1

    def forward(self, images: ImageInput) -> Prediction:
        """Classify B images."""
        return self.classifier(self.encode(images))

    def encode(self, images: ImageInput) -> dict[str, Tensor]:
        """Return each feature's unit vectors (B, D), in float16.

        Images are first shrunk to `settings.max_pixels`, unless they come as an `ImageBatch`.
        """
        batch = images if isinstance(images, ImageBatch) else self._preprocess(images)
        return {name: quantize_vectors(module(batch)) for name, module in self.extractors.items()}

    def join_vectors(self, vectors: Mapping[str, Tensor]) -> Tensor:
        """Concatenate the features' vectors (..., D), weighted, into float32 unit vectors."""
        weights = self.feature_weights.items()
        return torch.cat([vectors[name].float() * weight**0.5 for name, weight in weights], -1)

    def _preprocess(self, images: ImageInput) -> ImageBatch:
        batch, side = as_image_batch(images), self.mosaic_side
        if self.max_pixels is None:
            return batch
        mosaics = None if side is None else [build_mosaic(image, side) for image in batch.images]
        shrunk = [limit_pixel_count(image, self.max_pixels) for image in batch.images]
        is_unchanged = all(a.shape == b.shape for a, b in zip(shrunk, batch.images, strict=True))
        return ImageBatch(shrunk, mosaics, batch.stacked if is_unchanged else None)


def build_quantizers(
    settings: ModelSettings, extractors: Mapping[str, Any]
) -> dict[str, BlockQuantizer]:
    """Return the quantizer of the training vectors of each feature with `codebook.stored_bits`.

    A block is one component's gradient for its mean or for its variance. The tail is the occupancy.
    """
    quantizers = {}
    for name, feature in settings.active_features.items():
        if feature.kind == "fisher" and (bits := feature.codebook.stored_bits):
            component_count, dimension_count = extractors[name].pooling.means.shape
            quantizers[name] = BlockQuantizer(bits, 2 * component_count, dimension_count)
    return quantizers


def get_mosaic_side(extractors: Iterable[Extractor]) -> int | None:
    """Return the side of the mosaic that the full-resolution feature reads, if there is one."""
    sides = [e.mosaic_side for e in list_image_extractors(list(extractors)) if e.mosaic_side]
    return sides[0] if sides else None
