"""The scores of a linear SVM for each of DTD's 47 attributes, as a feature of other images."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from subcat_torch.features.extractor import FeatureExtractor, extract_vectors, quantize_vectors
from subcat_torch.heads.classifier import VectorClassifier
from subcat_torch.ops.image_batch import ImageInput, as_image_batch

BLOCK_COLUMNS = 256


class AttributeExtractor(nn.Module):
    """Score images with linear SVMs over several features.

    The biases center each score on the SVMs' training set. Raw scores all lie near −1, which would
    dominate their differences.

    Args:
        parts: The features that the SVMs take, by name.
        weights: For each of the parts, its rows (D, attributes) of the SVMs' weights.
        bias: Shape (attributes,).
        training_digests: The SHA-256 (N, 32) of the images that the SVMs were fitted on.
    """

    bias: Tensor
    training_digests: Tensor

    def __init__(
        self,
        parts: Mapping[str, FeatureExtractor],
        weights: Mapping[str, Tensor],
        bias: Tensor,
        training_digests: Tensor,
    ):
        super().__init__()
        self.part_names = list(parts)
        self.parts = nn.ModuleList(parts.values())
        for name in parts:
            self.register_buffer(f"weights_{name}", weights[name])
        self.register_buffer("bias", bias)
        self.register_buffer("training_digests", training_digests)

    def forward(self, images: ImageInput) -> Tensor:
        """Map B images to scores (B, attributes)."""
        vectors = extract_vectors(list_image_extractors([self]), as_image_batch(images))
        return self.compute_scores([quantize_vectors(part) for part in vectors])

    def compute_scores(self, vectors: Sequence[Tensor]) -> Tensor:
        """Map the parts' unit vectors (B, D) to scores (B, attributes)."""
        # In float64, so that the batch an image comes in cannot change its quantized vector.
        scores = self.bias.to(torch.float64)
        for name, part in zip(self.part_names, vectors, strict=True):
            scores = scores + part.double() @ getattr(self, f"weights_{name}").double()
        return scores


type Extractor = FeatureExtractor | AttributeExtractor


def list_image_extractors(extractors: Sequence[Extractor]) -> list[FeatureExtractor]:
    """Replace each attribute feature by its parts, which are the ones that read pixels."""
    flattened: list = []
    for extractor in extractors:
        flattened += extractor.parts if isinstance(extractor, AttributeExtractor) else [extractor]
    return flattened


def are_thread_safe(extractors: Iterable[Extractor]) -> bool:
    """Return whether several threads may run all of `extractors` at once."""
    return all(e.local_model.is_thread_safe for e in list_image_extractors(list(extractors)))


def compute_primal_weights(
    classifier: VectorClassifier, feature_weights: Mapping[str, float]
) -> tuple[dict[str, Tensor], Tensor]:
    """Convert linear one-vs-rest SVMs to the `weights` and `bias` of an AttributeExtractor."""
    svms = classifier.head.multiclass
    weights, bias = {}, torch.zeros_like(svms.biases)
    for name, train_vectors in classifier.kernel.vectors.items():
        blocks = train_vectors.split(BLOCK_COLUMNS, 1)
        primal = torch.cat([(svms.coefficients @ block.double()).T for block in blocks])
        weights[name] = (feature_weights[name] * primal).float()
        bias -= torch.cat([block.double().mean(0) for block in blocks]) @ weights[name].double()
    return weights, bias
