"""The improved Fisher vector of Perronnin et al., as a fixed or trainable layer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from subcat_torch.errors import InputError
from subcat_torch.features.gmm import GaussianMixture, apply_projection, concatenate_points, fit_pca
from subcat_torch.features.local import LocalFeatures
from subcat_torch.features.module_state import disable_autocast
from subcat_torch.features.pooling import Pooling, signed_sqrt
from subcat_torch.ops.gmm import (
    Mixture,
    MixtureStatistics,
    Projection,
    check_mixture,
    split_moments,
)

# Gradients under this fraction of their sampling noise are a residual of fitting the mixture.
MIN_GRADIENT_TO_NOISE = 0.5
MEAN_ABSOLUTE_NORMAL = (2 / math.pi) ** 0.5
MIN_NORM = 1e-24
# One descriptor contributes an L1 norm of order 1. Far below that, the direction is rounding error.
MIN_DIFFERENTIABLE_NORM = 0.01
MAX_LOG_OFFSET = math.log(100)  # bounds the factor by which training scales a weight or variance
OFFSET_NAMES = ("weight_offsets", "mean_offsets", "variance_offsets")


class _FisherTerms(NamedTuple):
    statistics: MixtureStatistics
    count_gains: Tensor  # (K, 1)
    first_gains: Tensor  # (K, D)
    second_gains: Tensor  # (K, D)
    noise_gains: Tensor  # (K, 1)


class FisherEncoder(Pooling):
    """Maps sets of descriptors (..., n, F) to improved Fisher vectors (..., 2·K·D).

    With posteriors qₖ and z = (x − μₖ) / σₖ, the gradients are uₖ = Σqₖz / √πₖ and
    vₖ = Σqₖ(z² − 1) / √(2πₖ). The vector holds all u, then all v, after a signed square root and
    L2 normalization, which also cancels the usual factor 1/n.

    Args:
        mixture: The weights π (K,), means μ (K, D) and variances σ² (K, D). They are copied, unless
            they require gradients.
        projection: A PCA from F to D dimensions; None if F = D.
        fused: Whether float32 without gradients runs on the Numba or Triton kernels.
        occupancy: If positive, K entries √Σqₖ are appended, with this fraction of the squared
            norm. They separate classes that have components of their own, whose gradients average
            to zero because the mixture fits their descriptors.
        min_gradient_to_noise: With `occupancy`, gradients below this fraction of their sampling
            noise are attenuated, and the K entries take the remaining norm. This applies to an
            image with components of its own, whose gradients are rounding error.
        trainable: Whether to add the parameters `weight_offsets`, `mean_offsets` and
            `variance_offsets`, as `requires_grad_()` also does. They start at zero, and any values
            give a valid mixture: see `apply_offsets`. The projection stays fixed.
        approximate: Whether the CPU kernel multiplies 16-bit integers and drops posteriors under
            3e-4. It costs about 1e-4 of cosine on photographs, and 2e-3 on noise-free patterns.

    Attributes:
        weights, means, variances: Buffers with the mixture, before any offsets.
        pca_mean, pca_basis: Buffers with the projection, or None.
    """

    weights: Tensor
    means: Tensor
    variances: Tensor
    pca_mean: Tensor | None
    pca_basis: Tensor | None
    weight_offsets: nn.Parameter | None
    mean_offsets: nn.Parameter | None
    variance_offsets: nn.Parameter | None

    def __init__(
        self,
        mixture: Mixture,
        projection: Projection | None = None,
        fused: bool = True,
        occupancy: float = 0,
        min_gradient_to_noise: float = MIN_GRADIENT_TO_NOISE,
        trainable: bool = False,
        approximate: bool = False,
    ):
        super().__init__()
        if not 0 <= occupancy <= 1:
            raise InputError(f"Expected occupancy in [0, 1], got {occupancy}.")
        self.fused = fused
        self.approximate = approximate
        self.occupancy = occupancy
        self.min_gradient_to_noise = min_gradient_to_noise
        self._remove_offsets()
        self.mixture, self.projection = mixture, projection
        check_mixture(self.mixture, self.projection)
        if trainable:
            self._add_offsets()

    @classmethod
    def fit(
        cls,
        descriptors: Tensor | Sequence[Tensor],
        components: int = 64,
        dimensions: int = 64,
        iterations: int = 30,
        seed: int = 0,
        fused: bool = True,
        use_float16: bool = False,
        approximate: bool = False,
        **options: Any,
    ) -> Self:
        """Fit a PCA and a mixture, and return their encoder.

        Args:
            descriptors: Shape (n, F), or a list of tensors (n_i, F).
            components: K.
            dimensions: The number of principal components. D is the smaller of this and F.
            iterations: The maximum number of EM steps.
            seed: Seeds the initialization of the mixture.
            fused: Whether float32 runs on the Numba or Triton kernels.
            use_float16: See `GaussianMixture`.
            approximate: Applies to both EM and the encoder.
            **options: Other arguments of the constructor, such as `occupancy` and `trainable`.
        """
        if dimensions < 1:
            raise InputError(f"Expected dimensions >= 1, got {dimensions}.")
        descriptors = concatenate_points(descriptors)
        with disable_autocast(descriptors.device):
            projection = fit_pca(descriptors, dimensions)
            points = apply_projection(descriptors, projection)
        gmm = GaussianMixture(
            components,
            iterations,
            seed=seed,
            fused=fused,
            use_float16=use_float16,
            approximate=approximate,
        )
        return cls(gmm.fit(points).mixture, projection, fused, approximate=approximate, **options)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], **options: Any) -> Self:
        """Build an encoder from a `state_dict()`, with the constructor's other arguments."""
        projection = None
        if "pca_basis" in state:
            projection = Projection(state["pca_mean"], state["pca_basis"])
        return cls(_read_mixture(state, ""), projection, **options)

    @property
    def mixture(self) -> Mixture:
        """The current mixture: the buffers, or new tensors if there are offsets to apply.

        Assigning a mixture replaces the buffers, and resets any offsets to zero.
        """
        mixture = Mixture(self.weights, self.means, self.variances)
        if self.mean_offsets is None:
            return mixture
        return apply_offsets(mixture, *(getattr(self, name) for name in OFFSET_NAMES))

    @mixture.setter
    def mixture(self, mixture: Mixture) -> None:
        mixture = Mixture(*mixture)
        check_mixture(mixture)
        if self.mean_offsets is not None:
            mixture = Mixture._make(part.detach() for part in mixture)
            for name, part in zip(OFFSET_NAMES, mixture, strict=True):
                getattr(self, name).data = torch.zeros_like(part)  # an optimizer may hold them
        self._set_state(mixture._asdict())

    @property
    def projection(self) -> Projection | None:
        """The PCA, if any. Assigning a projection replaces the buffers."""
        if self.pca_mean is None or self.pca_basis is None:
            return None
        return Projection(self.pca_mean, self.pca_basis)

    @projection.setter
    def projection(self, projection: Projection | None) -> None:
        mean, basis = projection or (None, None)
        self._set_state({"pca_mean": mean, "pca_basis": basis})

    @property
    def descriptor_size(self) -> int:
        """F."""
        basis = self.pca_basis
        return self.means.shape[1] if basis is None else basis.shape[0]

    @property
    def chunk_bytes(self) -> int | None:
        """The memory per chunk of a run, if `accumulate` takes float16 on Triton's kernels."""
        return self._get_terms(self.means).statistics.chunk_bytes

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze the parameters. An encoder that has none becomes trainable."""
        if requires_grad and not list(self.parameters()):
            self._add_offsets()
        return super().requires_grad_(requires_grad)

    def merge_offsets(self) -> Self:
        """Store the trained mixture in the buffers, and remove the parameters."""
        mixture = Mixture._make(part.detach() for part in self.mixture)
        self._remove_offsets()
        self.mixture = mixture
        return self

    def finalize(self, statistics: Tensor) -> Tensor:
        """Convert moments (segments, K, 1 + 2D) to vectors (segments, 2·K·D [+ K])."""
        with disable_autocast(statistics.device):
            terms = self._get_terms(statistics)
            count, first, second = split_moments(statistics)
            u = first * terms.first_gains
            v = torch.addcmul(count * terms.count_gains, second, terms.second_gains)
            # No cancellation follows, so float64 is no longer needed.
            dtype = terms.noise_gains.dtype
            gradients = torch.cat([u.to(dtype), v.to(dtype)], 1).flatten(1)
            if not self.occupancy:
                return _normalize_roots(gradients)
            return self._append_occupancy(gradients, count[..., 0].to(dtype), terms.noise_gains)

    def extra_repr(self) -> str:
        """Return the arguments that `repr` shows."""
        components, dimensions = self.means.shape
        return f"{components=}, {dimensions=}, occupancy={self.occupancy}"

    def _append_occupancy(self, gradients: Tensor, counts: Tensor, noise_gains: Tensor) -> Tensor:
        norms = gradients.abs().sum(1, keepdim=True)
        # For independent descriptors, each entry of uₖ and vₖ has the variance Σqₖ / πₖ.
        # A matrix product's rounding would depend on the batch size.
        min_norms = (signed_sqrt(counts) * noise_gains.T).sum(1, keepdim=True)
        # Normalizing a residual to full length would give the image an arbitrary direction.
        ratios = norms / torch.maximum(min_norms.clamp(min=MIN_NORM), norms)
        lengths = _detach_residual((1 - self.occupancy) ** 0.5 * ratios, norms)
        gradient_part = signed_sqrt(gradients) * (lengths * norms.clamp(min=MIN_NORM).rsqrt())
        occupancy_part = _normalize_roots(counts) * (1 - lengths.square()).sqrt()
        return torch.cat([_detach_residual(gradient_part, norms), occupancy_part], 1)

    def _accumulate_sets(self, sets: Tensor) -> Tensor:
        # Only `accumulate` passes float16 on, because its caller guarantees the norms.
        return self._get_terms(sets).statistics(sets.to(self.means.dtype))[0]

    def _accumulate_runs(self, features: LocalFeatures) -> Tensor:
        statistics = self._get_terms(features.values).statistics
        if not statistics.is_fused(features.values):
            return super()._accumulate_runs(features)
        return statistics.compute_run_moments(
            features.values, features.run_lengths, features.run_images, features.image_count
        )

    def _accumulate_segments(
        self, values: Tensor, segment_ids: Tensor, segment_count: int
    ) -> Tensor:
        statistics = self._get_terms(values).statistics
        return statistics.compute_segment_moments(values, segment_ids, segment_count)

    def _get_terms(self, inputs: Tensor) -> _FisherTerms:
        return self._get_derived(
            lambda: self._compute_terms(inputs),
            inputs,
            (self.fused, self.min_gradient_to_noise, self.approximate),
        )

    def _compute_terms(self, inputs: Tensor) -> _FisherTerms:
        mixture, needs_graph = self.mixture, torch.is_grad_enabled() and inputs.requires_grad
        statistics = MixtureStatistics(
            mixture, self.projection, self.fused and not needs_graph, self.approximate
        )
        weights, variances = mixture.weights[:, None].double(), mixture.variances.double()
        count_gains = (2 * weights).rsqrt()
        noise_scale = self.min_gradient_to_noise * MEAN_ABSOLUTE_NORMAL * 2 * variances.shape[1]
        return _FisherTerms(
            statistics,
            -count_gains,
            (weights * variances).rsqrt(),
            count_gains / variances,
            (noise_scale * weights.rsqrt()).to(mixture.means.dtype),
        )

    def _add_offsets(self) -> None:
        mixture = Mixture._make(part.detach() for part in self.mixture)
        self._set_state(mixture._asdict())
        for name, part in zip(OFFSET_NAMES, mixture, strict=True):
            self.register_parameter(name, nn.Parameter(torch.zeros_like(part)))

    def _remove_offsets(self) -> None:
        for name in OFFSET_NAMES:
            self.register_parameter(name, None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Convert between the states of fixed and trainable encoders."""
        keys = [prefix + name for name in Mixture._fields]
        offset_keys = [prefix + name for name in OFFSET_NAMES]
        if all(key in state_dict for key in keys):
            if self.mean_offsets is not None:
                for key, offset_key in zip(keys, offset_keys, strict=True):
                    state_dict.setdefault(offset_key, torch.zeros_like(state_dict[key]))
            elif all(key in state_dict for key in offset_keys):
                state_dict.update(zip(keys, _read_mixture(state_dict, prefix), strict=True))
                for key in offset_keys:
                    del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *args)


def apply_offsets(
    mixture: Mixture, weight_offsets: Tensor, mean_offsets: Tensor, variance_offsets: Tensor
) -> Mixture:
    """Return the mixture with π ∝ π₀·exp(b(α)), μ = μ₀ + σ₀·β and σ² = σ₀²·exp(b(γ)).

    α, β and γ are the three offsets, and b(t) = L·tanh(t / L) with L = `MAX_LOG_OFFSET`. They have
    no units, so one learning rate suits any scale of descriptors, and weight decay regularizes
    toward `mixture`. The bound b keeps weights and variances from vanishing.
    """
    weight_factors, variance_factors = (
        (MAX_LOG_OFFSET * (offsets / MAX_LOG_OFFSET).tanh()).exp()
        for offsets in (weight_offsets, variance_offsets)
    )
    weights = mixture.weights * weight_factors
    return Mixture(
        weights * (mixture.weights.sum() / weights.sum()),  # exact at zero offsets
        mixture.means + mixture.variances.sqrt() * mean_offsets,
        mixture.variances * variance_factors,
    )


def _read_mixture(state: Mapping[str, Tensor], prefix: str) -> Mixture:
    mixture = Mixture._make(state[prefix + name] for name in Mixture._fields)
    if prefix + OFFSET_NAMES[0] not in state:
        return mixture
    return apply_offsets(mixture, *(state[prefix + name] for name in OFFSET_NAMES))


def _normalize_roots(values: Tensor) -> Tensor:
    # The roots have the L1 norm as squared L2 norm. In float32, `sum` is more precise than `norm`.
    norms = values.abs().sum(1, keepdim=True)
    return _detach_residual(signed_sqrt(values) * norms.clamp(min=MIN_NORM).rsqrt(), norms)


def _detach_residual(values: Tensor, norms: Tensor) -> Tensor:
    """Stop the gradient of rows with `norms` near zero, where that of a normalization diverges."""
    if not values.requires_grad:
        return values
    return torch.where(norms < MIN_DIFFERENTIABLE_NORM, values.detach(), values)
