"""Eq. 4 to 6 and 8, which use x′: the mean of a subcategory's M members that are nearest to x."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from subcat_torch.config.classifier import SubcategorySettings
from subcat_torch.errors import InputError
from subcat_torch.heads.module import FixedDtypeModule
from subcat_torch.ops.groups import PADDING, compute_mean_weights, gather_gram_blocks
from subcat_torch.ops.knn import SearchMethod, find_nearest_members
from subcat_torch.ops.llc import compute_locality_codes
from subcat_torch.ops.svdd import centre_weights

FLOAT32_RIDGE = 1e-6  # relative to the squared norms; about 16 rounding errors


def fit_centers(
    gram: Tensor,
    members: Tensor,
    settings: SubcategorySettings,
    penalty: float,
    use_fused_kernels: bool = True,
) -> Tensor:
    """Return each subcategory's center f (Eq. 5 and 6), as weights (J, m) on its members.

    Args:
        gram: (N, N) Gram matrix. With svdd=cvxpylayers, the result is differentiable in it.
        members: (J, m) padded member table.
        settings: The classifier's settings.
        penalty: C of Eq. 5.
        use_fused_kernels: Use the QP solver's Numba or Triton kernel.
    """
    blocks, valid = gather_gram_blocks(gram, members), members != PADDING
    nearest = find_nearest_members(blocks, blocks, valid, settings.averaged + 1, settings.neighbors)
    indices = torch.arange(members.shape[1], device=gram.device)[:, None]
    # Among duplicates an image need not be its own nearest neighbor, so it is removed by index.
    is_neighbor = (nearest != indices) & (nearest != PADDING)
    is_neighbor &= is_neighbor.cumsum(2) <= settings.averaged
    is_averaged = ((nearest[..., None] == indices.T) & is_neighbor[..., None]).any(2)
    is_averaged |= (indices == indices.T) & ~is_neighbor.any(2, keepdim=True)  # alone: x′ = x
    averaging = compute_mean_weights(is_averaged, gram.dtype)
    mean_blocks = averaging @ blocks @ averaging.mT
    weights = centre_weights(mean_blocks, valid, penalty, settings.svdd, use_fused_kernels)
    return (weights[:, None] @ averaging)[:, 0]


class _Bucket(NamedTuple):
    """Subcategories that are padded to one width m."""

    members: Tensor  # (J, m), the valid ones first
    valid: Tensor  # (J, m)
    mean_weights: Tensor  # (J, M): in x′, of the nearest member, the second nearest, and so on
    blocks: Tensor  # (J, m, m): member·member
    center_products: Tensor  # (J, m): member·f

    def find_nearest_means(self, cross: Tensor, method: SearchMethod) -> list[Tensor]:
        """For T queries x, return the images (J, T, M) in x′, then x′·x′, x′·x and x′·f (J, T)."""
        members, valid, mean_weights, blocks, center_products = self
        to_query = cross.gather(1, members.reshape(1, -1).expand(cross.shape[0], -1))
        to_query = to_query.unflatten(1, members.shape).transpose(0, 1)  # (J, T, m)
        nearest = find_nearest_members(blocks, to_query, valid, mean_weights.shape[1], method)
        nearest.clamp_(min=0)
        averaging = to_query.new_zeros(to_query.shape)
        averaging.scatter_add_(2, nearest, mean_weights[:, None].expand_as(nearest))
        tables = averaging @ blocks, to_query, center_products[:, None].expand_as(to_query)
        products = [(t.gather(2, nearest) @ mean_weights[..., None])[..., 0] for t in tables]
        return [members[:, None].expand_as(to_query).gather(2, nearest), *products]


class SearchTables(NamedTuple):
    """The values of `WithinSubcategoryScorer` that do not depend on the queries."""

    gram: Tensor  # (L, L)
    buckets: list[_Bucket]
    positions: Tensor  # (J,): of each subcategory in the concatenated buckets
    center_norms: Tensor  # (J,): f·f
    mean_weights: Tensor  # (J, M)
    is_empty: Tensor  # (J,)


class WithinSubcategoryScorer(FixedDtypeModule):
    """Computes Pw = exp(−‖x′ − f‖) and the contributions w (Eq. 8) of J subcategories.

    Args:
        gram: (L, L) Gram matrix of the landmarks, in float64 or float32. A model file omits it if
            the fusion weight is 0, and the module then cannot be called.
        members: (J, m) padded member table.
        centers: (J, m) centers f, as weights on the members.
        settings: The classifier's settings.
    """

    gram: Tensor | None
    members: Tensor
    centers: Tensor

    def __init__(
        self, gram: Tensor | None, members: Tensor, centers: Tensor, settings: SubcategorySettings
    ):
        super().__init__()
        self.settings = settings
        self.register_buffer("gram", gram)
        self.register_buffer("members", members)
        self.register_buffer("centers", centers)

    @classmethod
    def from_state_dict(
        cls, state: Mapping[str, Tensor], settings: SubcategorySettings, prefix: str = ""
    ) -> Self:
        """Rebuild the module from the entries of `state` whose keys start with `prefix`."""
        members, centers = state[f"{prefix}members"], state[f"{prefix}centers"]
        return cls(state.get(f"{prefix}gram"), members, centers, settings)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Take the presence of `gram` from the state, as a saved copy may lack it."""
        gram = state_dict.get(f"{prefix}gram")
        if f"{prefix}members" in state_dict and (gram is None) != (self.gram is None):
            self.gram = None if gram is None else torch.empty_like(gram, device=self.members.device)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def build_tables(self, is_held_out: Tensor | None = None) -> SearchTables:
        """Prepare for `forward`. Landmarks marked in `is_held_out` (L,) are excluded from x′."""
        if self.gram is None:
            raise InputError(
                "Expected a fusion weight of 0, because the model was saved with that weight and"
                " has no Gram matrix. Fit it again with classifier.term set to the new weight."
            )
        valid = self.members != PADDING
        if is_held_out is not None:
            valid &= ~is_held_out[self.members]
        order = valid.byte().argsort(dim=1, descending=True, stable=True)
        members = self.members.gather(1, order).clamp(min=0)
        valid, centers = valid.gather(1, order), self.centers.gather(1, order)
        blocks = gather_gram_blocks(self.gram, members).double()
        center_products = (blocks @ centers[..., None])[..., 0]
        mean_weights = compute_mean_weights(valid[:, : self.settings.averaged], blocks.dtype)
        partition = _partition_by_size(valid, mean_weights.shape[1])
        buckets = [
            _Bucket(
                members[rows, :width],
                valid[rows, :width],
                mean_weights[rows],
                blocks[rows, :width, :width],
                center_products[rows, :width],
            )
            for rows, width in partition
        ]
        positions = torch.cat([rows for rows, _ in partition]).argsort()
        center_norms = (centers * center_products).sum(1)
        return SearchTables(self.gram, buckets, positions, center_norms, mean_weights, ~valid[:, 0])

    def forward(self, cross: Tensor, norms: Tensor, tables: SearchTables) -> tuple[Tensor, Tensor]:
        """Return Pw and w, both (T, J), from K(query, landmark) (T, L) and K(query, query) (T,)."""
        settings = self.settings
        means = [bucket.find_nearest_means(cross, settings.neighbors) for bucket in tables.buckets]
        images, mean_norms, query_products, center_products = (
            torch.cat(parts).index_select(0, tables.positions).transpose(0, 1)
            for parts in zip(*means, strict=True)
        )
        center_distances = mean_norms - 2 * center_products + tables.center_norms
        within = (-center_distances.clamp(min=0).sqrt()).exp()

        # Squared, less the query's squared norm.
        distances = (mean_norms - 2 * query_products).masked_fill(tables.is_empty, torch.inf)
        atom_count = min(settings.sparsity, len(tables.is_empty))
        atom_distances, atoms = distances.topk(atom_count, largest=False)
        selection = torch.arange(cross.shape[0], device=cross.device)[:, None], atoms
        atom_gram = _compute_mean_gram(
            tables.gram, images[selection], tables.mean_weights[atoms], mean_norms[selection]
        )
        codes = compute_locality_codes(
            atom_gram,
            query_products[selection],
            norms,
            atom_distances.isfinite(),
            settings.locality,
        )
        return within, torch.zeros_like(within).scatter(1, atoms, codes)

    def count_values_per_query(self) -> int:
        """Return the number of float64 temporaries that `forward` needs for one query."""
        count, width = self.members.shape
        averaged_count = min(self.settings.averaged, width)
        return count * width + (min(self.settings.sparsity, count) * averaged_count) ** 2


def _partition_by_size(valid: Tensor, min_width: int) -> list[tuple[Tensor, int]]:
    """Return the indices and the width of each bucket, with one bucket per octave of sizes.

    On a GPU, padding costs less than more launches. Compiled code needs static shapes.
    """
    if not valid.is_cpu or torch.compiler.is_compiling():
        return [(torch.arange(len(valid), device=valid.device), valid.shape[1])]
    sizes = valid.sum(1).clamp(min=min_width)
    octaves = sizes.double().log2().ceil()
    buckets = [(octaves == octave).nonzero()[:, 0] for octave in octaves.unique()]
    return [(rows, int(sizes[rows].max())) for rows in buckets]


def _compute_mean_gram(gram: Tensor, images: Tensor, weights: Tensor, norms: Tensor) -> Tensor:
    """Return the Gram matrices (T, P, P) of P means of `images` with `weights`, both (T, P, M).

    `norms` (T, P) is their diagonal. Gathering the entries dominates the cost, so each mean is
    multiplied only with the next P / 2 in cyclic order, and symmetry gives the rest.
    """
    means = torch.arange(images.shape[1], device=gram.device)[:, None]
    partners = (means + means[1 : len(means) // 2 + 1, 0]) % len(means)
    flat_indices = (images * len(gram))[..., None] + images[:, partners].flatten(2)[:, :, None]
    entries = gram.reshape(-1).index_select(0, flat_indices.flatten()).view_as(flat_indices)
    if gram.dtype == torch.float32:
        # Rounding must not make the matrix of the differences from a near-duplicate indefinite.
        entries, norms = entries.double(), norms * (1 + FLOAT32_RIDGE)
    partner_weights = weights[:, partners]
    products = ((weights[:, :, None] @ entries).view_as(partner_weights) * partner_weights).sum(3)
    mean_gram = torch.diag_embed(norms)
    mean_gram[:, means, partners] = products
    mean_gram[:, partners, means] = products
    return mean_gram
