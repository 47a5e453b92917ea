"""The base class of this package's modules."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn


class FixedDtypeModule(nn.Module):
    """A module whose buffers follow `.to(device)`, but ignore `.to(dtype)`, `.half()` and the like.

    Distances are computed from inner products by subtraction, so the fitted state needs float64.
    The training vectors need their original dtype in order to match that state.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def apply_without_cast(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(apply_without_cast, recurse)
