"""Run large matrix products on an x86 CPU with oneDNN.

torch runs float32 products with MKL, which has half the throughput on AMD processors. Under
`torch.compile` and `torch.export`, everything here falls back to `F.linear`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MIN_ROW_COUNT = 64  # with fewer rows, reordering the weights costs more than it saves
AVAILABLE = (
    torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and torch.backends.mkldnn.is_available()
)
# With AVX2 alone, GELU fused into the product takes five times as long as a separate pass.
FUSES_GELU = torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear(rows, weight, bias)`, with oneDNN if no argument requires gradients."""
    if _is_supported(rows, weight, bias) and rows.numel() >= MIN_ROW_COUNT * rows.shape[-1]:
        return _apply_linear(rows, weight, bias)
    return F.linear(rows, weight, bias)


def repeated_linear(weight: Tensor, bias: Tensor, row_count: int) -> Callable[[Tensor], Tensor]:
    """Return `linear` bound to `weight` and `bias`, for many blocks of `row_count` rows.

    The weights are reordered only once. Blocks of other lengths are accepted too.
    """
    packed_weight = None
    if _is_supported(weight, bias):
        packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, row_count)

    def apply_to_block(block: Tensor) -> Tensor:
        if packed_weight is None or len(block) != row_count or not _is_supported(block):
            return linear(block, weight, bias)
        return _apply_linear(block, packed_weight, bias)

    return apply_to_block


def _apply_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def _is_supported(*tensors: Tensor | None) -> bool:
    if not AVAILABLE or torch.compiler.is_compiling():
        return False
    return all(
        t is None or (t.is_cpu and t.dtype == torch.float32 and not t.requires_grad)
        for t in tensors
    )


class PackedLinear(nn.Linear):
    """A linear layer for CPU inference that caches its weights in oneDNN's layout.

    It can apply GELU to its output without a copy. Create one with `convert`.
    """

    _dtype: torch.dtype
    _gelu: bool
    _packed: dict[int, tuple[Tensor, Tensor | None]]  # by row count, which determines the layout
    _packed_state: list[tuple[int, int]]  # each parameter's address and version when packed

    @classmethod
    def convert(cls, layer: Any, dtype: torch.dtype, gelu: bool) -> None:
        """Convert an `nn.Linear` in place.

        Args:
            layer: The layer. It keeps `weight`, which some networks read without calling it.
            dtype: The dtype of the product and of the output.
            gelu: Whether to apply GELU to the output.
        """
        layer.__class__, layer._dtype, layer._gelu = cls, dtype, gelu
        layer._packed, layer._packed_state = {}, []

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": {}}  # oneDNN's tensors cannot be pickled

    def forward(self, input: Tensor) -> Tensor:
        """Map (..., in_features) to (..., out_features)."""
        needs_gradients = torch.is_grad_enabled() and (
            input.requires_grad or self.weight.requires_grad
        )
        row_count, input = input.numel() // input.shape[-1], input.to(self._dtype)
        if torch.compiler.is_compiling() or needs_gradients or not input.is_cpu:
            output = F.linear(input, *self._cast_parameters())
            return F.gelu(output) if self._gelu else output
        operands = input, *self._get_packed_parameters(row_count)
        if row_count < MIN_ROW_COUNT:
            output = F.linear(*operands)
        elif self._gelu and FUSES_GELU:
            return torch.ops.mkldnn._linear_pointwise(*operands, "gelu", [], "none")
        else:
            output = _apply_linear(*operands)
        return torch.ops.aten.gelu_(output) if self._gelu else output

    def _cast_parameters(self) -> tuple[Tensor, Tensor | None]:
        return self.weight.to(self._dtype), None if self.bias is None else self.bias.to(self._dtype)

    def _get_packed_parameters(self, row_count: int) -> tuple[Tensor, Tensor | None]:
        # Tensors created in inference mode have no version counter.
        state = [(p.data_ptr(), 0 if p.is_inference() else p._version) for p in self.parameters()]
        if state != self._packed_state:
            self._packed, self._packed_state = {}, state
        if (parameters := self._packed.get(row_count)) is None:
            weight, bias = self._cast_parameters()
            if row_count >= MIN_ROW_COUNT:
                weight = torch.ops.mkldnn._reorder_linear_weight(weight, row_count)
            parameters = self._packed[row_count] = weight, bias
        return parameters

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._packed = {}
        super()._load_from_state_dict(*arguments, **options)
