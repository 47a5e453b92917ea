"""Codes of points over other points, from inner products: locality-constrained and sparse."""

import torch
import torch.nn.functional as F
from torch import Tensor

from subcat_torch.ops.linalg import solve_systems

# Relative to the squared norms, and just above a float64 Gram matrix's rounding error. It affects
# the code only where the point coincides with an atom, which makes the system singular.
RIDGE = 1e-13
FIDELITY_FACTOR = 20  # times the minimum λ at which every point has a nonzero sparse code
ADMM_ITERATIONS = 500


def compute_locality_codes(
    atom_gram: Tensor, cross: Tensor, norms: Tensor, valid: Tensor, locality: float
) -> Tensor:
    """Solve (V + λ·diag(d)) z = 1 and scale z to sum to 1, for B points with P atoms each.

    V is the Gram matrix of the differences atom − point, and d holds their lengths.

    Args:
        atom_gram: atom·atom, of shape (B, P, P).
        cross: atom·point, of shape (B, P).
        norms: point·point, of shape (B,).
        valid: (B, P) mask of the atoms to use. The others get a code of 0.
        locality: λ.

    Returns:
        z, of shape (B, P).
    """
    local_gram = atom_gram - cross[:, :, None] - cross[:, None, :] + norms[:, None, None]
    distances = local_gram.diagonal(dim1=1, dim2=2).clamp(min=0).sqrt()
    ridge = RIDGE * torch.where(norms > 0, norms, 1)[:, None]
    diagonal = torch.where(valid, locality * distances + ridge, 1)
    system = local_gram * (valid[:, :, None] & valid[:, None, :]) + torch.diag_embed(diagonal)
    codes = solve_systems(system, valid.to(system.dtype))
    return codes / torch.where(valid.any(1), codes.sum(1), 1)[:, None]


def compute_sparse_codes(blocks: Tensor) -> Tensor:
    """Minimize ‖Z‖₁ + λ/2·‖X − XZ‖² with diag(Z) = 0, by ADMM.

    Song et al.'s Eq. 1 requires X = XZ, which has no solution with more dimensions than points.
    This is its form for noisy data.

    Args:
        blocks: XᵀX, of shape (B, n, n).

    Returns:
        Z, of shape (B, n, n). Column i is the code of point i.
    """
    is_diagonal = torch.eye(blocks.shape[1], dtype=torch.bool, device=blocks.device)
    weighted = compute_fidelity_weights(blocks) * blocks
    eigenvalues, eigenvectors = torch.linalg.eigh(weighted)
    step = eigenvalues.mean(1).clamp(min=1)[:, None, None]
    inverse = (eigenvectors / (eigenvalues[:, None] + step)) @ eigenvectors.mT
    codes = dual = torch.zeros_like(blocks)
    for _ in range(ADMM_ITERATIONS):
        shifted = inverse @ (weighted + step * (codes - dual)) + dual
        codes = (shifted.sign() * F.relu(shifted.abs() - 1 / step)).masked_fill(is_diagonal, 0)
        dual = shifted - codes
    return codes


def compute_fidelity_weights(blocks: Tensor) -> Tensor:
    """Return λ (B, 1, 1) for `compute_sparse_codes`.

    A point that is orthogonal to all others has a zero code at any λ, and is ignored.
    """
    max_products = (blocks - torch.diag_embed(blocks.diagonal(dim1=1, dim2=2))).abs().amax(2)
    min_of_max = max_products.masked_fill(max_products == 0, torch.inf).amin(1)
    return (FIDELITY_FACTOR / min_of_max)[:, None, None]
