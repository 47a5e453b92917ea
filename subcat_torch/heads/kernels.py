"""Kernels between queries and the training vectors, and their weighted sums over features."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subcat_torch.config.model import ModelSettings
from subcat_torch.config.schema import KernelName
from subcat_torch.errors import InputError
from subcat_torch.heads.module import FixedDtypeModule
from subcat_torch.ops.gram import (
    CHI2,
    DOT,
    AdditiveKernel,
    Products,
    compute_cross_gram,
    compute_squared_norms,
    compute_training_gram,
    multiplies_in_float32,
    requires_portable_path,
)

MIN_SPREAD = 1e-6  # anything less is rounding error among copies of one vector
MAX_CACHED_BYTES = 2**29  # of one feature's transformed training vectors
SAMPLED_COLUMN_COUNT = 16
FEATURE_PREFIX = "feature_"  # separates feature names from nn.Module's attributes


@dataclass
class _TrainingCache:
    """Values derived from a kernel's buffers, and the state of those buffers at that time."""

    buffers: list[Tensor]
    signatures: list[tuple]
    samples: list[Tensor]
    transformed: Tensor | None = None
    norms: Tensor | None = None

    @classmethod
    def from_buffers(cls, buffers: list[Tensor]) -> Self:
        signatures = [
            (b.shape, b.dtype, b.device, None if b.is_inference() else b._version) for b in buffers
        ]
        # Inference tensors and writes through `.data` have no version, so values are sampled too.
        samples = [b[..., :: max(1, b.shape[-1] // SAMPLED_COLUMN_COUNT)].clone() for b in buffers]
        return cls(buffers, signatures, samples)

    def has_same_buffers(self, other: Self) -> bool:
        return (
            self.signatures == other.signatures
            and all(a is b for a, b in zip(self.buffers, other.buffers, strict=True))
            and all(map(torch.equal, self.samples, other.samples))
        )


class Kernel(FixedDtypeModule):
    """One feature's kernel between queries and the training vectors.

    For unit vectors every kernel has K(x, x) = 1. With x̂ = x / Σ|x| and
    d² = K(x, x) + K(y, y) − 2K(x, y):

        linear      x·y
        hellinger   Σ sign(xy) √|x̂ŷ|
        chi2        Σ 2x̂ŷ / (|x̂| + |ŷ|)
        exp_chi2    exp(−γ d² / spread), with the d² of chi2
        rbf         the same, with the d² of linear
        polynomial  ((1 + γ x·y) / (1 + γ)) ** degree

    Args:
        name: One of the kernels above.
        vectors: The training vectors (N, D), which are not copied.
        gamma: γ.
        degree: The degree of the polynomial kernel.
        part_weights: For vectors that concatenate parts of equal length, each part's fraction of
            the mean d² under rbf.

    Attributes:
        spread: The mean d² between training vectors. `fit` sets it for exp_chi2 and rbf.
        scales: The factor of each part. `fit` sets it for rbf with `part_weights`.
    """

    vectors: Tensor
    spread: Tensor | None
    scales: Tensor | None

    def __init__(
        self,
        name: KernelName,
        vectors: Tensor,
        gamma: float = 1,
        degree: int = 3,
        part_weights: Sequence[float] = (),
    ):
        super().__init__()
        self.name, self.gamma, self.degree = name, gamma, degree
        self.part_weights = tuple(part_weights)
        self.register_buffer("vectors", vectors.detach())
        self.register_buffer("spread", None)
        self.register_buffer("scales", None)
        self._cache: _TrainingCache | None = None

    def fit(self, indices: Tensor | None = None) -> Tensor:
        """Fit to the training vectors at `indices`, or to all, and return their Gram matrix."""
        vectors = self.vectors if indices is None else self.vectors[indices]
        if self.name == "rbf" and self.part_weights:
            variances = vectors.double().var(0, correction=0)
            variances = variances.view(len(self.part_weights), -1).sum(1).clamp(min=MIN_SPREAD)
            self.scales = (variances.new_tensor(self.part_weights) / variances).sqrt()
        gram = compute_training_gram(self._transform_vectors(vectors), self._additive_kernel)
        norms = gram.diagonal().clone()
        if self.name in ("exp_chi2", "rbf"):
            spread = 2 * (norms.mean() - gram.mean()) * len(gram) / max(1, len(gram) - 1)
            self.spread = spread.clamp(min=MIN_SPREAD)
        return self._apply_nonlinearity(gram, norms[:, None], norms)

    def load_fitted_state(self, state: Mapping[str, Tensor], prefix: str = "") -> None:
        """Take the buffers that `fit` would set from the keys of `state` with `prefix`."""
        if self.name in ("exp_chi2", "rbf"):
            self.spread = state[f"{prefix}spread"]
        self.scales = state.get(f"{prefix}scales")

    def forward(self, queries: Tensor, exact: bool = False) -> Products:
        """Return K(query, training) (T, N) and K(query, query) (T,), as float64.

        Args:
            queries: (T, D), of any floating dtype.
            exact: Multiply in float64 throughout. Otherwise a CPU uses float32 for long vectors.
        """
        if queries.ndim != 2 or queries.shape[1] != self.vectors.shape[1]:
            raise InputError(
                f"Expected vectors of shape (T, {self.vectors.shape[1]}), got"
                f" {tuple(queries.shape)}."
            )
        if not torch.is_grad_enabled():
            queries = queries.detach()
        if requires_portable_path(queries, self.vectors):
            return self._compute_values(queries, self._transform_vectors(self.vectors), None, exact)
        return self._compute_values(queries, *self._get_training_operands(exact), exact)

    def compute_gram_tile(self, rows: slice, columns: slice) -> Tensor:
        """Return the Gram matrix between two ranges of the training vectors."""
        transformed = self._transform_vectors(self.vectors[columns])
        return self._compute_values(self.vectors[rows], transformed, None, exact=False)[0]

    def extra_repr(self) -> str:
        """Describe the kernel in `repr`."""
        return f"{self.name}, vectors={tuple(self.vectors.shape)}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._cache = None  # releases the previous device's memory
        return super()._apply(fn, recurse)

    @property
    def _additive_kernel(self) -> AdditiveKernel:
        return CHI2 if self.name in ("chi2", "exp_chi2") else DOT

    def _get_training_operands(self, exact: bool) -> tuple[Tensor, Tensor | None]:
        """Return the transformed training vectors, and their squared norms if those are needed."""
        buffers = [self.vectors] if self.scales is None else [self.vectors, self.scales]
        cache = _TrainingCache.from_buffers(buffers)
        if (previous := self._cache) is not None and previous.has_same_buffers(cache):
            cache = previous
        self._cache, kernel, transformed = cache, self._additive_kernel, cache.transformed
        if transformed is None:
            transformed = self._transform_vectors(self.vectors)
            is_upcast = transformed.is_cpu and not multiplies_in_float32(transformed, kernel)
            dtype = torch.float64 if is_upcast else transformed.dtype
            if transformed.numel() * dtype.itemsize <= MAX_CACHED_BYTES:
                transformed = cache.transformed = transformed.to(dtype)
        finds_duplicates = not exact and multiplies_in_float32(transformed, kernel)
        if cache.norms is None and (self.spread is not None or finds_duplicates):
            cache.norms = compute_squared_norms(transformed, kernel)
        return transformed, cache.norms

    def _compute_values(
        self, queries: Tensor, transformed: Tensor, train_norms: Tensor | None, exact: bool
    ) -> Products:
        if train_norms is None and self.spread is not None:
            train_norms = compute_squared_norms(transformed, self._additive_kernel)
        cross, norms = compute_cross_gram(
            self._transform_vectors(queries), transformed, self._additive_kernel, exact, train_norms
        )
        cross = self._apply_nonlinearity(cross, norms[:, None], train_norms)
        return cross, self._apply_nonlinearity(norms.clone(), norms, norms)

    def _transform_vectors(self, vectors: Tensor) -> Tensor:
        if self.scales is not None:  # in float64, because the parts are far from the origin
            return (vectors.unflatten(1, (len(self.scales), -1)) * self.scales[:, None]).flatten(1)
        if self.name not in ("hellinger", "chi2", "exp_chi2"):
            return vectors
        normalized = F.normalize(vectors.to(torch.promote_types(vectors.dtype, torch.float32)), p=1)
        if self.name != "hellinger":
            return normalized
        if requires_portable_path(normalized):
            return normalized.abs().sqrt().copysign(normalized)
        return normalized.abs().sqrt_().copysign_(normalized)

    def _apply_nonlinearity(
        self, products: Tensor, row_norms: Tensor, column_norms: Tensor | None
    ) -> Tensor:
        """Convert `products` of the additive kernel to this kernel's values, in place."""
        if self.name == "polynomial":
            return products.mul_(self.gamma).add_(1).div_(1 + self.gamma).pow_(self.degree)
        if self.spread is None or column_norms is None:
            return products
        distances = products.mul_(-2).add_(row_norms).add_(column_norms).clamp_(min=0)
        return distances.mul_(-self.gamma / self.spread).exp_()


class WeightedKernelSum(nn.Module):
    """Named weighted sums of the features' kernels.

    Args:
        kernels: The kernel of each feature, all over the same training images.
        weights: For each sum, the weights of some features, which add up to 1. The classifier uses
            "all", and also "subcategories" and "novelty" if they are present.
    """

    def __init__(self, kernels: Mapping[str, Kernel], weights: Mapping[str, Mapping[str, float]]):
        super().__init__()
        self.feature_names = tuple(kernels)
        self.kernels = nn.ModuleDict({FEATURE_PREFIX + name: k for name, k in kernels.items()})
        self.weights = {name: dict(by_feature) for name, by_feature in weights.items()}

    @classmethod
    def from_settings(
        cls,
        settings: ModelSettings,
        vectors: Mapping[str, Tensor],
        novelty_features: Sequence[str] = (),
    ) -> Self:
        """Build the unfitted kernels of a model.

        Args:
            settings: The model's settings.
            vectors: The training vectors (N, D) of each active feature.
            novelty_features: The features from which novelty is computed. They must have no
                codebook, whose training images have different statistics from all later images.
        """
        kernels = {
            name: Kernel(
                feature.kernel, vectors[name], settings.gamma, settings.degree, feature.part_weights
            )
            for name, feature in settings.active_features.items()
        }
        weights = {"all": settings.weights}
        if settings.subcategory_feature:
            weights["subcategories"] = {settings.subcategory_feature: 1.0}
        if novelty_features:
            weights["novelty"] = settings.compute_weights(novelty_features)
        return cls(kernels, weights)

    @property
    def vectors(self) -> dict[str, Tensor]:
        """The training vectors (N, D) of each feature."""
        return {name: self.get_kernel(name).vectors for name in self.feature_names}

    @property
    def device(self) -> torch.device:
        """The device of the training vectors."""
        return self.get_kernel(self.feature_names[0]).vectors.device

    def get_kernel(self, feature_name: str) -> Kernel:
        """Return the kernel of one feature."""
        kernel = self.kernels[FEATURE_PREFIX + feature_name]
        assert isinstance(kernel, Kernel)
        return kernel

    def fit(self, indices: Tensor | None = None) -> dict[str, Tensor]:
        """Fit each kernel to the images at `indices`, or to all, and return each sum's Gram matrix.

        Sums with equal weights share one tensor.
        """
        return self._sum_features(lambda name: self.get_kernel(name).fit(indices))

    def select_images(self, indices: Tensor, grams: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Keep the training images at `indices`, and return their part of the `grams` of `fit`."""
        for kernel in map(self.get_kernel, self.feature_names):
            kernel.vectors = kernel.vectors[indices]
        parts = {gram: gram[indices[:, None], indices] for gram in set(grams.values())}
        return {name: parts[gram] for name, gram in grams.items()}

    def forward(self, vectors: Mapping[str, Tensor], exact: bool = False) -> dict[str, Products]:
        """Return each sum of `Kernel.forward`, for the query `vectors` (T, D) of each feature."""
        if any(name not in vectors for name in self.feature_names):
            raise InputError(
                f"Expected vectors of the features {list(self.feature_names)}, got {list(vectors)}."
            )
        values = {name: self.get_kernel(name)(vectors[name], exact) for name in self.feature_names}
        cross = self._sum_features(lambda name: values[name][0])
        norms = self._sum_features(lambda name: values[name][1])
        return {name: (cross[name], norms[name]) for name in self.weights}

    def compute_gram_tile(self, rows: slice, columns: slice) -> Tensor:
        """Return the Gram matrix of the sum "all" between two ranges of the training images."""
        first, *others = (
            self.get_kernel(name).compute_gram_tile(rows, columns).mul_(weight)
            for name, weight in self.weights["all"].items()
        )
        return sum(others, first)

    def _sum_features(self, compute_term: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Accumulate one feature's term at a time, once for each distinct set of weights."""
        keys = {name: tuple(weights.items()) for name, weights in self.weights.items()}
        distinct_weights = {keys[name]: weights for name, weights in self.weights.items()}
        totals: dict[tuple, Tensor] = {}
        for feature in self.feature_names:
            term = compute_term(feature)
            for key, weights in distinct_weights.items():
                if feature in weights and key in totals:
                    totals[key].add_(term, alpha=weights[feature])
                elif weights == {feature: 1}:
                    totals[key] = term
                elif feature in weights:
                    totals[key] = weights[feature] * term
            del term
        return {name: totals[key] for name, key in keys.items()}
