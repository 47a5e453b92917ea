"""A diagonal Gaussian mixture fitted by EM, and the PCA that precedes it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from subcat_torch.errors import InputError
from subcat_torch.features.module_state import FittedModule, disable_autocast
from subcat_torch.features.pooling import check_point_sets, check_points
from subcat_torch.ops.device import poll_async_results
from subcat_torch.ops.gmm import (
    BLOCK_POSTERIORS,
    Mixture,
    MixtureStatistics,
    Projection,
    check_mixture,
    compute_logits,
    expand_mixture,
    split_moments,
)
from subcat_torch.ops.kmeans import fit_kmeans, sum_by_cluster

KMEANS_ITERATIONS = 5
VARIANCE_FLOOR = 1e-4  # relative to the largest variance of the data
CONSTANT_VARIANCE = 1e-12  # relative to the largest square; smaller variances are rounding error
MIN_COMPONENT_COUNT = 0.5  # a component with a smaller sum of posteriors is reinitialized
SPLIT_OFFSET = 0.5  # in standard deviations
MAX_FLOAT16_ENTRY = 128  # its square is finite in float16
PCA_BLOCK_ROWS = 16384
# Approximate EM. With these, held-out descriptors are as likely as after steps on all points.
MAX_SUBSETS, MIN_SUBSET_POINTS_PER_COMPONENT, FULL_STEPS = 4, 250, 3


class GaussianMixture(FittedModule):
    """A Gaussian mixture with diagonal covariances, fitted by EM from a k-means initialization.

    Args:
        components: K, the number of Gaussians.
        iterations: The maximum number of EM steps.
        tolerance: EM stops once a step changes the mean log-likelihood by less than this.
        seed: Seeds the initialization.
        fused: Whether float32 runs on the Numba or Triton kernels.
        use_float16: Whether a GPU rounds float32 points to 11 significant bits about their mean,
            and multiplies on float16 tensor cores.
        approximate: Whether EM on a CPU multiplies 16-bit integers, drops posteriors under 3e-4,
            and takes all but its last three steps on alternating subsets of many points.

    Attributes:
        weights: A buffer of shape (K,). All buffers are empty until `fit` or `load_state_dict`.
        means: A buffer of shape (K, D).
        variances: A buffer of shape (K, D).
        history: The mean log-likelihood before each step of the last `fit`.
    """

    weights: Tensor
    means: Tensor
    variances: Tensor

    def __init__(
        self,
        components: int = 64,
        iterations: int = 30,
        tolerance: float = 1e-3,
        seed: int = 0,
        fused: bool = True,
        use_float16: bool = False,
        approximate: bool = False,
    ):
        super().__init__()
        self.components = components
        self.iterations = iterations
        self.tolerance = tolerance
        self.seed = seed
        self.fused = fused
        self.use_float16 = use_float16
        self.approximate = approximate
        self.history: list[float] = []
        self._set_state({name: torch.empty(0) for name in Mixture._fields})

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], **options: Any) -> Self:
        """Build a fitted module from its `state_dict()`, on the same device."""
        module = cls(**options)
        module.mixture = Mixture._make(state[name] for name in Mixture._fields)
        return module

    @property
    def mixture(self) -> Mixture:
        """The weights, means and variances. Assigning a mixture replaces the buffers."""
        if self.weights.numel() == 0:
            raise InputError(
                "The GaussianMixture is not fitted. Call fit or load_state_dict first."
            )
        return Mixture(self.weights, self.means, self.variances)

    @mixture.setter
    def mixture(self, mixture: Mixture) -> None:
        mixture = Mixture(*mixture)
        check_mixture(mixture)
        self._set_state(mixture._asdict())
        self.components = len(mixture.weights)

    def fit(self, points: Tensor | Sequence[Tensor]) -> Self:
        """Fit the mixture on the device of `points`, in their dtype but at least in float32.

        Args:
            points: Shape (n, D), or a list of tensors (n_i, D), with at least K points in all.
        """
        points = concatenate_points(points)
        if not 1 <= self.components <= len(points):
            raise InputError(
                f"Cannot fit {self.components} components to {len(points)} points:"
                " components must be between 1 and the number of points."
            )
        with disable_autocast(points.device):
            self.mixture, self.history = self._run_em(points.contiguous())
        return self

    def forward(self, points: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
        """Compute the log-likelihood of each point, differentiably.

        Args:
            points: Shape (..., n, D), or a list of tensors (n_i, D).

        Returns:
            log Σₖ πₖ N(x | μₖ, σₖ²), of shape (..., n), or a list of tensors (n_i,).
        """
        mixture = self.mixture
        if isinstance(points, (list, tuple)):
            check_point_sets(points, mixture.means.shape[1])
            log_likelihoods = self._compute_log_likelihoods(torch.cat(list(points)), mixture)
            return list(log_likelihoods.split([part.shape[0] for part in points]))
        return self._compute_log_likelihoods(points, mixture)

    def score(self, points: Tensor | Sequence[Tensor]) -> float:
        """Return the mean log-likelihood of `points`, (n, D) or a list of (n_i, D)."""
        mixture = self.mixture
        points = concatenate_points(points, mixture.means.shape[1]).to(mixture.means.dtype)
        with torch.no_grad(), disable_autocast(points.device):
            statistics = MixtureStatistics(mixture, None, self.fused)
            return float(statistics(points[None])[1]) / len(points)

    def extra_repr(self) -> str:
        """Return the arguments that `repr` shows."""
        return f"components={self.components}"

    def _compute_log_likelihoods(self, points: Any, mixture: Mixture) -> Tensor:
        check_points(points, mixture.means.shape[1], batched=True)
        blocks = [points.flatten(0, -2).to(mixture.means.dtype)]
        if not torch.compiler.is_compiling():
            blocks = blocks[0].split(max(1, BLOCK_POSTERIORS // len(mixture.weights)))
        with disable_autocast(points.device):
            terms = expand_mixture(mixture, None)
            parts = [compute_logits(block, terms)[0].logsumexp(1) for block in blocks]
            return torch.cat(parts).view(points.shape[:-1])

    def _run_em(self, points: Tensor) -> tuple[Mixture, list[float]]:
        floor = compute_variance_floor(points)
        generator = torch.Generator().manual_seed(self.seed)
        subsets = self._split_points(points, generator)
        mixture = _initialize_from_kmeans(subsets[0], self.components, floor, generator)
        history: list[float] = []
        for step in range(self.iterations - FULL_STEPS if len(subsets) > 1 else 0):
            subset = subsets[step % len(subsets)]
            mixture, subset_likelihood = run_em_step(subset, mixture, floor, self.fused, True)
            history.append(float(subset_likelihood))
        first_full_step = len(history)

        origin, scale = points.new_zeros(()), 1.0
        if self.use_float16 and MixtureStatistics(mixture, None, self.fused).uses_triton:
            points, origin, scale = convert_to_float16(points, floor)
        mixture = rescale_mixture(mixture, -origin * scale, scale)
        step_count = self.iterations - first_full_step
        steps = iterate_em(
            points, mixture, floor * scale**2, step_count, self.fused, self.approximate
        )
        for next_mixture, log_likelihood in poll_async_results(steps):
            mixture = next_mixture
            history.append(log_likelihood + points.shape[1] * math.log(scale))
            if (
                len(history) > first_full_step + 1
                and abs(history[-1] - history[-2]) < self.tolerance
            ):
                break
        return rescale_mixture(mixture, origin, 1 / scale), history

    def _split_points(self, points: Tensor, generator: torch.Generator) -> Sequence[Tensor]:
        """Return random disjoint subsets for approximate EM on a CPU, or else all `points`."""
        count = min(MAX_SUBSETS, len(points) // (MIN_SUBSET_POINTS_PER_COMPONENT * self.components))
        if count < 2 or not (self.approximate and points.is_cpu):
            return [points]
        order = torch.randperm(len(points), generator=generator, device="cpu")
        return points.index_select(0, order).tensor_split(count)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Allocate the buffers of an unfitted module, whose shapes only the state can supply."""
        tensors = [state_dict.get(prefix + name) for name in Mixture._fields]
        if self.weights.numel() == 0 and all(t is not None and t.numel() for t in tensors):
            dtype = torch.promote_types(self.weights.dtype, tensors[0].dtype)
            self.mixture = Mixture._make(t.detach().to(self.weights.device, dtype) for t in tensors)
        super()._load_from_state_dict(state_dict, prefix, *args)


def concatenate_points(points: Tensor | Sequence[Tensor], size: int | None = None) -> Tensor:
    """Check training points, (n, size) or a list of such, and return them as one tensor.

    The result is detached, and at least float32.
    """
    if isinstance(points, (list, tuple)):
        check_point_sets(points, size)
        points = torch.cat(list(points))
    check_points(points, size)
    assert isinstance(points, Tensor)
    return points.detach().to(torch.promote_types(points.dtype, torch.float32))


def fit_pca(points: Tensor, dimensions: int) -> Projection:
    """Return the projection of `points` (n, F) on up to `dimensions` principal axes, unwhitened."""
    mean = points.mean(0)
    scatter = points.new_zeros(len(mean), len(mean), dtype=torch.float64)
    for block in points.split(PCA_BLOCK_ROWS):
        centered = block - mean
        scatter += centered.T @ centered
    basis = torch.linalg.eigh(scatter).eigenvectors.flip(1)[:, :dimensions]
    # The sign of an eigenvector depends on the solver. Fix it, so that devices agree.
    signs = basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()
    return Projection(mean, (basis * signs).to(points.dtype).contiguous())


def apply_projection(points: Tensor, projection: Projection) -> Tensor:
    """Map `points` (n, F) to (n, D)."""
    return torch.addmm(-projection.mean @ projection.basis, points, projection.basis)


def compute_variance_floor(points: Tensor) -> float:
    """Return the minimum variance of a component fitted to `points` (n, D)."""
    max_variance = float(points.var(0, correction=0).max())
    is_constant = max_variance <= CONSTANT_VARIANCE * float(points.abs().max()) ** 2
    return VARIANCE_FLOOR * (1 if is_constant else max_variance)


def convert_to_float16(points: Tensor, floor: float) -> tuple[Tensor, Tensor, float]:
    """Return scale · (points − origin) as float16, the origin, and the scale."""
    origin = points.mean(0)
    centered = points - origin
    scale = MAX_FLOAT16_ENTRY / max(float(centered.abs().max()), floor**0.5)
    return centered.mul_(scale).half(), origin, scale


def rescale_mixture(mixture: Mixture, offset: Tensor, scale: float) -> Mixture:
    """Return the mixture of scale · x + offset."""
    return Mixture(mixture.weights, mixture.means * scale + offset, mixture.variances * scale**2)


def iterate_em(
    points: Tensor,
    mixture: Mixture,
    floor: float,
    step_count: int,
    use_fused_kernels: bool,
    approximate: bool = False,
) -> Iterator[tuple[Mixture, Tensor]]:
    """Yield the results of `step_count` successive calls of `run_em_step`."""
    for _ in range(step_count):
        mixture, log_likelihood = run_em_step(
            points, mixture, floor, use_fused_kernels, approximate
        )
        yield mixture, log_likelihood


def run_em_step(
    points: Tensor,
    mixture: Mixture,
    floor: float,
    use_fused_kernels: bool = True,
    approximate: bool = False,
) -> tuple[Mixture, Tensor]:
    """Run one EM step on `points` (n, D), with variances of at least `floor`.

    Returns:
        The updated mixture, and the mean log-likelihood before the update.
    """
    statistics = MixtureStatistics(mixture, None, use_fused_kernels, approximate)
    moments, log_likelihoods = statistics(points[None])
    return _estimate_parameters(moments[0], mixture.means, floor), log_likelihoods[0] / len(points)


def _initialize_from_kmeans(
    points: Tensor, component_count: int, floor: float, generator: torch.Generator
) -> Mixture:
    centers, labels, _ = fit_kmeans(points[None], component_count, KMEANS_ITERATIONS, generator)
    residuals = points[None] - centers[0][labels]
    first, counts = sum_by_cluster(residuals, labels, component_count)
    second, _ = sum_by_cluster(residuals.square_(), labels, component_count)
    moments = torch.cat([counts, first, second], 2)[0].double()
    return _estimate_parameters(moments, centers[0], floor)


def _estimate_parameters(moments: Tensor, means: Tensor, floor: float) -> Mixture:
    """The M step, from `moments` centered on `means`."""
    counts, first, second = split_moments(moments)
    counts = counts.clamp(min=MIN_COMPONENT_COUNT)
    shifts = first / counts
    variances = (second / counts - shifts**2).clamp(min=floor)
    counts, new_means, variances = _reinitialize_empty(counts[:, 0], means + shifts, variances)
    return Mixture._make(t.to(means.dtype) for t in (counts / counts.sum(), new_means, variances))


def _reinitialize_empty(
    counts: Tensor, means: Tensor, variances: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Replace each empty component by half of another, split along its axis of largest variance.

    Components are split in descending order of count times variance, at most once per step.
    """
    is_empty = counts <= MIN_COMPONENT_COUNT
    max_variances, axes = variances.max(1)
    priorities = (counts * max_variances).masked_fill(is_empty, -1)
    split_order = priorities.argsort(descending=True, stable=True)
    empty_ranks = is_empty.cumsum(0) - 1
    is_replaced = is_empty & (empty_ranks < (~is_empty).sum())
    identity = torch.arange(len(counts), device=counts.device)
    sources = torch.where(is_replaced, split_order[empty_ranks], identity)
    is_split = split_order.argsort() < is_replaced.sum()
    offsets = torch.zeros_like(means).scatter(
        1, axes[:, None], SPLIT_OFFSET * max_variances.sqrt()[:, None]
    )
    signs = is_replaced.to(means.dtype) - is_split.to(means.dtype)
    new_counts = counts[sources] / (1 + signs.abs())
    return new_counts, means[sources] + signs[:, None] * offsets[sources], variances[sources]
