"""Encoders that assign each descriptor to its nearest visual words: BoVW, VLAD, LLC and KCB."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from subcat_torch.errors import InputError
from subcat_torch.features.gmm import apply_projection, concatenate_points, fit_pca
from subcat_torch.features.module_state import disable_autocast
from subcat_torch.features.pooling import Pooling, signed_sqrt
from subcat_torch.ops.gmm import Projection
from subcat_torch.ops.kmeans import fit_large_kmeans, sum_by_index
from subcat_torch.ops.linalg import solve_systems
from subcat_torch.ops.nearest import CenterSearch, assign_to_centers

# Relative to the largest variance, and added to each, as in VLFeat's recognition demo.
WHITENING_FLOOR = 0.01
RADIUS_SAMPLE_SIZE = 2**14
MIN_RADIUS = 1e-3  # relative to the norm of the points; a smaller radius is rounding error
MIN_DIFFERENTIABLE_RESIDUAL = 1e-3  # relative to the radius
BLOCK_RESIDUAL_VALUES = 2**27
CPU_BLOCK_ROWS = 1024  # their residuals fit the cache


class Vocabulary(NamedTuple):
    """K visual words: k-means centers of descriptors, after centering and optional whitening.

    Attributes:
        words: Shape (K, D). They are centered, which avoids cancellation in their scores.
        radius: The root mean square distance from a training descriptor to its word; a scalar.
        origin: The mean descriptor, of shape (F,).
        basis: The whitening matrix (F, D), or None if F = D. Whitened points are L2-normalized.
    """

    words: Tensor
    radius: Tensor
    origin: Tensor
    basis: Tensor | None = None

    @classmethod
    def fit(
        cls,
        descriptors: Tensor | Sequence[Tensor],
        words: int,
        whitened: int | None = None,
        iterations: int = 10,
        seed: int = 0,
    ) -> Self:
        """Fit a vocabulary by k-means.

        Args:
            descriptors: Shape (n, F), or a list of tensors (n_i, F).
            words: K, at most the number of descriptors.
            whitened: The number of principal components to whiten; None only centers.
            iterations: The maximum number of k-means updates.
            seed: Seeds the initialization.
        """
        descriptors = concatenate_points(descriptors)
        if not 1 <= words <= len(descriptors):
            raise InputError(
                f"Expected words between 1 and the {len(descriptors)} descriptors, got {words}."
            )
        with disable_autocast(descriptors.device):
            origin, basis = descriptors.mean(0), None
            if whitened:
                origin, basis = pca = fit_pca(descriptors, whitened)
                variances = apply_projection(descriptors, pca).var(0, correction=0)
                basis = basis / (variances + WHITENING_FLOOR * variances.max()).sqrt()
            points = _transform_descriptors(descriptors, origin, basis)
            centers = fit_large_kmeans(points, words, iterations, seed)
            sample = points[:: max(1, len(points) // RADIUS_SAMPLE_SIZE)]
            residuals = sample - centers[assign_to_centers(sample, centers)]
            squares = (part.square().sum(1).mean() for part in (residuals, MIN_RADIUS * points))
            return cls(centers, torch.maximum(*squares).sqrt(), origin, basis)

    def transform(self, descriptors: Tensor) -> Tensor:
        """Map `descriptors` (n, F) to the space of the words, (n, D)."""
        return _transform_descriptors(descriptors, self.origin, self.basis)


def _transform_descriptors(descriptors: Tensor, origin: Tensor, basis: Tensor | None) -> Tensor:
    descriptors = descriptors.to(origin.dtype)
    if basis is None:
        return descriptors - origin
    return F.normalize(apply_projection(descriptors, Projection(origin, basis)))


class CodebookEncoder(Pooling):
    """The base class of poolings that code each descriptor by its nearest words.

    Args:
        vocabulary: Its tensors become the buffers `words`, `radius`, `origin` and `basis`. They are
            copied, unless they require gradients.
        root: Whether a signed square root precedes the L2 normalization.
        nearest: The number of words per descriptor.
    """

    words: Tensor
    radius: Tensor
    origin: Tensor
    basis: Tensor | None

    def __init__(self, vocabulary: Vocabulary, root: bool, nearest: int = 1):
        super().__init__()
        if nearest < 1:
            raise InputError(f"Expected nearest >= 1, got {nearest}.")
        self.vocabulary = vocabulary
        self.root = root
        self.nearest = nearest

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], **options: Any) -> Self:
        """Build an encoder from a `state_dict()`, with the constructor's other arguments."""
        return cls(Vocabulary(**state), **options)

    @property
    def vocabulary(self) -> Vocabulary:
        """The buffers. Assigning a vocabulary replaces them."""
        return Vocabulary(self.words, self.radius, self.origin, self.basis)

    @vocabulary.setter
    def vocabulary(self, vocabulary: Vocabulary) -> None:
        self._set_state(Vocabulary(*vocabulary)._asdict())

    @property
    def descriptor_size(self) -> int:
        """F."""
        return self.origin.shape[0]

    def finalize(self, statistics: Tensor) -> Tensor:
        """Convert pooled codes (segments, K) to unit vectors of the same shape."""
        with disable_autocast(statistics.device):
            return F.normalize(self._apply_root(statistics))

    def extra_repr(self) -> str:
        """Return the arguments that `repr` shows."""
        return f"words={len(self.words)}, root={self.root}, nearest={self.nearest}"

    def _compute_codes(self, points: Tensor, word_indices: Tensor) -> Tensor:
        """Return the codes (n, nearest, ...) of `points` (n, D) for their words (n, nearest)."""
        raise NotImplementedError

    def _reduce_codes(self, codes: Tensor, bin_indices: Tensor, bin_count: int) -> Tensor:
        return sum_by_index(codes, bin_indices, bin_count)

    def _accumulate_sets(self, sets: Tensor) -> Tensor:
        set_count = sets.shape[0]
        segment_ids = torch.arange(set_count, device=sets.device)[:, None]
        return self._accumulate_blocks(sets, segment_ids.expand(sets.shape[:2]), set_count)

    def _accumulate_segments(
        self, values: Tensor, segment_ids: Tensor, segment_count: int
    ) -> Tensor:
        return self._accumulate_blocks(values[None], segment_ids[None], segment_count)

    def _accumulate_blocks(self, sets: Tensor, segment_ids: Tensor, segment_count: int) -> Tensor:
        """Pool `sets` (B, n, F) by `segment_ids` (B, n), in blocks along n."""
        search = self._get_derived(lambda: CenterSearch(self.words), sets)
        if torch.compiler.is_compiling():  # splitting would specialize the graph on n
            return self._accumulate_block(search, sets, segment_ids, segment_count)
        block_rows = max(1, BLOCK_RESIDUAL_VALUES // (len(sets) * self.nearest * sets.shape[2]))
        if sets.is_cpu and self.nearest > 1:
            block_rows = min(block_rows, CPU_BLOCK_ROWS)
        blocks = zip(sets.split(block_rows, 1), segment_ids.split(block_rows, 1), strict=True)
        parts = (self._accumulate_block(search, *block, segment_count) for block in blocks)
        total = next(parts)
        for statistics in parts:
            total = self.merge(total, statistics)
        return total

    def _accumulate_block(
        self, search: CenterSearch, sets: Tensor, segment_ids: Tensor, segment_count: int
    ) -> Tensor:
        word_count = self.words.shape[0]
        points = _transform_descriptors(sets.flatten(0, 1), self.origin, self.basis)
        word_indices = search(points, min(self.nearest, word_count))
        bin_indices = (word_indices + word_count * segment_ids.flatten()[:, None]).flatten()
        codes = self._compute_codes(points, word_indices).flatten(0, 1)
        bins = self._reduce_codes(codes, bin_indices, segment_count * word_count)
        return bins.unflatten(0, (segment_count, word_count))

    def _compute_residuals(self, points: Tensor, word_indices: Tensor) -> Tensor:
        """Return x − word, of shape (n, nearest, D)."""
        words = F.embedding(word_indices, self.words)
        if torch.compiler.is_compiling() or points.requires_grad or words.requires_grad:
            return points[:, None] - words
        return torch.sub(points[:, None], words, out=words)

    def _apply_root(self, statistics: Tensor) -> Tensor:
        return signed_sqrt(statistics) if self.root else statistics


class BagOfWords(CodebookEncoder):
    """The histogram of nearest words, of shape (..., K). It has no gradient."""

    def _compute_codes(self, points: Tensor, word_indices: Tensor) -> Tensor:
        return torch.ones_like(word_indices, dtype=points.dtype)


class Vlad(CodebookEncoder):
    """Σ (x − word) per word, normalized per word and then as a whole, of shape (..., K·D)."""

    def finalize(self, statistics: Tensor) -> Tensor:
        """Convert sums of residuals (segments, K, D) to unit vectors (segments, K·D)."""
        with disable_autocast(statistics.device):
            directions = F.normalize(self._apply_root(statistics), dim=2)
            if directions.requires_grad:
                # A flat region coincides with its word, where the derivative diverges.
                norms = statistics.detach().norm(dim=2, keepdim=True)
                is_zero = norms <= MIN_DIFFERENTIABLE_RESIDUAL * self.radius
                directions = torch.where(is_zero, directions.detach(), directions)
            return F.normalize(directions.flatten(1))

    def _compute_codes(self, points: Tensor, word_indices: Tensor) -> Tensor:
        return self._compute_residuals(points, word_indices)


class LocalityCoding(CodebookEncoder):
    """The approximated LLC of Wang et al., max-pooled and clamped at 0, of shape (..., K).

    A descriptor's code solves (V + ridge·trace(V)·I) z = 1 and is scaled to sum to 1, where V is
    the Gram matrix of its residuals from the `nearest` words.
    """

    def __init__(self, vocabulary: Vocabulary, root: bool, nearest: int = 1, ridge: float = 1e-4):
        super().__init__(vocabulary, root, nearest)
        self.ridge = ridge

    def merge(self, total: Tensor, statistics: Tensor) -> Tensor:
        """Return the elementwise maximum."""
        return torch.maximum(total, statistics)

    def _compute_codes(self, points: Tensor, word_indices: Tensor) -> Tensor:
        residuals = self._compute_residuals(points, word_indices)
        gram = (residuals @ residuals.mT).double()
        diagonal = gram.diagonal(dim1=1, dim2=2)
        trace = diagonal.sum(1, keepdim=True)
        diagonal += torch.where(trace > 0, self.ridge * trace, 1)
        codes = solve_systems(gram, torch.ones_like(diagonal))
        return (codes / codes.sum(1, keepdim=True)).to(points.dtype)

    def _reduce_codes(self, codes: Tensor, bin_indices: Tensor, bin_count: int) -> Tensor:
        return codes.new_zeros(bin_count).scatter_reduce(0, bin_indices, codes, "amax")


class KernelCodebook(CodebookEncoder):
    """The codeword uncertainty of van Gemert et al., summed over descriptors, of shape (..., K).

    A descriptor is distributed over its `nearest` words in proportion to exp(−‖x − word‖² / 2σ²),
    where σ is `width` times the radius of the vocabulary.
    """

    def __init__(self, vocabulary: Vocabulary, root: bool, nearest: int = 1, width: float = 0.25):
        super().__init__(vocabulary, root, nearest)
        self.width = width

    def _compute_codes(self, points: Tensor, word_indices: Tensor) -> Tensor:
        distances = self._compute_residuals(points, word_indices).square_().sum(2)
        return (distances / (-2 * (self.width * self.radius) ** 2)).softmax(1)
