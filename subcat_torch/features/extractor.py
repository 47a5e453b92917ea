"""A local model and a pooling: images to one vector each."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from subcat_torch.config.features import FeatureSettings
from subcat_torch.features.local import LocalFeatures, LocalModel
from subcat_torch.features.pooling import Pooling, pool_features
from subcat_torch.ops.dispatch import uses_triton
from subcat_torch.ops.image_batch import ImageBatch, ImageInput, as_image_batch
from subcat_torch.ops.resize import build_mosaic

# Unit vectors lose about 1e-7 of cosine in half precision, and take half the disk and memory.
VECTOR_DTYPE = torch.float16
MIN_NORM = 1e-12


class FeatureExtractor(nn.Module):
    """Compute local features, and pool those of each image into one vector.

    Args:
        local_model: A descriptor or a backbone.
        pooling: Any pooling that accepts the local model's width.
        mosaic_side: If set, the input is a mosaic of this size, of full-resolution patches.
        settings: The settings that it was built from, if any. They identify it in the cache.
    """

    def __init__(
        self,
        local_model: LocalModel,
        pooling: Pooling,
        mosaic_side: int | None = None,
        settings: FeatureSettings | None = None,
    ):
        super().__init__()
        self.local_model = local_model
        self.pooling = pooling
        self.mosaic_side = mosaic_side
        self.settings = settings

    def forward_features(
        self, images: ImageInput, pooling_bytes: int | None = None
    ) -> Iterator[LocalFeatures]:
        """Yield the local features of `images` in blocks; see `LocalModel.forward_features`."""
        batch = as_image_batch(images)
        if (side := self.mosaic_side) is not None:
            batch = ImageBatch(batch.mosaics or [build_mosaic(i, side) for i in batch.images])
        return self.local_model.forward_features(batch, pooling_bytes)

    def forward(self, images: ImageInput) -> Tensor:
        """Map B images, as a tensor (B, C, H, W) or a list of any sizes, to vectors (B, D)."""
        return extract_vectors([self], as_image_batch(images))[0]


def extract_vectors(extractors: Sequence[FeatureExtractor], *batches: ImageBatch) -> list[Tensor]:
    """Return each extractor's vectors (B, D) of all `batches`. A shared local model runs once.

    On one CPU thread, a batch's vectors do not depend on the other batches.
    """
    groups: list[list[int]] = []
    for index, extractor in enumerate(extractors):
        for group in groups:
            first = extractors[group[0]]
            is_same_input = first.mosaic_side == extractor.mosaic_side
            if first.local_model is extractor.local_model and is_same_input:
                group.append(index)
                break
        else:
            groups.append([index])
    vectors: dict[int, Tensor] = {}
    is_triton = uses_triton(batches[0].device)
    for group in groups:
        poolings = [extractors[index].pooling for index in group]
        chunk_bytes = [(pooling.chunk_bytes or 0) if is_triton else 0 for pooling in poolings]
        pooling_bytes = max(chunk_bytes) if all(chunk_bytes) else None
        blocks = [extractors[group[0]].forward_features(batch, pooling_bytes) for batch in batches]
        vectors.update(zip(group, pool_features(poolings, *blocks), strict=True))
    return [vectors[index] for index in range(len(extractors))]


def quantize_vectors(vectors: Tensor) -> Tensor:
    """Return unit vectors in VECTOR_DTYPE, as the classifier, cache and model file hold them."""
    if vectors.element_size() < 4:
        vectors = vectors.float()
    return (
        vectors / torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp(min=MIN_NORM)
    ).to(VECTOR_DTYPE)
