"""Block-wise scalar quantization of float16 vectors, and its packed form.

With L = 2 ** bits levels, code c of a block with the scale s stands for s · (2c − L + 1) / (L − 1).
The largest entry of a block is always ±s, so quantized values determine their codes and scales.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from subcat_torch.utils.threads import parallel_map

CPU_TASK_VALUES, GPU_TASK_VALUES = 2**18, 2**25
MIN_SCALE = torch.finfo(torch.float16).tiny  # subnormal values are too coarse to give their codes
LOWEST_BITS = 0x0101010101010101  # of each byte of an int64


@dataclass(frozen=True)
class BlockQuantizer:
    """Quantizes the leading blocks of each vector. The entries after them, the tail, are kept.

    Args:
        bits: Per entry, from 2 to 5. With more, float16 values would not determine their codes.
        block_count: The number of blocks.
        block_size: The number of consecutive entries that share a scale.
    """

    bits: int
    block_count: int
    block_size: int

    def quantize(self, vectors: Tensor) -> Tensor:
        """Return float16 `vectors` (N, D) rounded to the levels, preserving each block's norm."""
        quantized = torch.empty_like(vectors)

        def quantize_rows(rows: slice) -> None:
            blocks = self._view_blocks(vectors[rows]).float()
            norms = torch.linalg.vector_norm(blocks, dim=2, keepdim=True)
            levels = self._convert_to_levels(self._convert_to_codes(blocks)[0])
            scales = norms * self._max_code / torch.linalg.vector_norm(levels, dim=2, keepdim=True)
            scales = scales.masked_fill(scales < MIN_SCALE, 0).half()
            self._view_blocks(quantized[rows]).copy_(self._scale_levels(levels, scales))

        self._map_rows(quantize_rows, quantized)
        quantized[:, self._length :] = vectors[:, self._length :]
        return quantized

    def pack(self, vectors: Tensor) -> dict[str, Tensor] | None:
        """Return the arguments of `unpack`, or None unless they reproduce `vectors` exactly."""

        def pack_rows(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            blocks = self._view_blocks(vectors[rows])
            codes, scales = self._convert_to_codes(blocks.float())
            planes = _pack_bit_planes(codes.char().flatten(1), self.bits)
            restored = self._scale_levels(self._convert_to_levels(codes), scales).half()
            errors = restored.sub_(blocks).abs_().amax()
            return planes, scales[..., 0].half(), errors[None]

        codes, scales, errors = map(
            torch.cat, zip(*self._map_rows(pack_rows, vectors), strict=True)
        )
        if errors.any():
            return None
        return {"codes": codes, "scales": scales, "tail": vectors[:, self._length :]}

    def unpack(self, packed: Mapping[str, Tensor]) -> Tensor:
        """Return the float16 vectors (N, D) of a result of `pack`."""
        planes, scales, tail = packed["codes"], packed["scales"], packed["tail"]
        vectors = tail.new_empty(len(tail), self._length + tail.shape[1])

        def unpack_rows(rows: slice) -> None:
            codes = self._view_blocks(_unpack_bit_planes(planes[rows])).float()
            values = self._scale_levels(self._convert_to_levels(codes), scales[rows, :, None])
            self._view_blocks(vectors[rows]).copy_(values)

        self._map_rows(unpack_rows, vectors)
        vectors[:, self._length :] = tail
        return vectors

    @property
    def _length(self) -> int:
        return self.block_count * self.block_size

    @property
    def _max_code(self) -> int:
        return 2**self.bits - 1

    def _view_blocks(self, vectors: Tensor) -> Tensor:
        return vectors[:, : self._length].unflatten(1, (self.block_count, self.block_size))

    def _convert_to_codes(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Divide [−m, m] into equal cells. Return each entry's cell, in place, and the maxima m."""
        maxima, half_count = blocks.abs().amax(2, keepdim=True), 2 ** (self.bits - 1)
        blocks.mul_(half_count / maxima.clamp(min=MIN_SCALE / 2**10)).add_(half_count)
        return blocks.floor_().clamp_(0, self._max_code), maxima

    def _convert_to_levels(self, codes: Tensor) -> Tensor:
        return codes.mul_(2).sub_(self._max_code)

    def _scale_levels(self, levels: Tensor, scales: Tensor) -> Tensor:
        # CUDA divides by a scalar in this way, and every device must give the same values.
        return levels.mul_(scales.float() * (1 / self._max_code))

    def _map_rows[Result](
        self, function: Callable[[slice], Result], vectors: Tensor
    ) -> list[Result]:
        value_count = CPU_TASK_VALUES if vectors.is_cpu else GPU_TASK_VALUES
        height = max(1, value_count // self._length)
        tasks = [slice(start, start + height) for start in range(0, len(vectors), height)]
        # Worker threads do not inherit the caller's inference mode.
        function = torch.inference_mode(torch.is_inference_mode_enabled())(function)
        return list((parallel_map if vectors.is_cpu else map)(function, tasks))


def _pack_bit_planes(codes: Tensor, bits: int) -> Tensor:
    """Convert int8 `codes` (N, n) to bytes (N, bits, W), where 8W is n padded to a multiple of 64.

    Bit s of byte j in plane p is bit p of code s·W + j. An int64 processes eight bytes at once.
    """
    words = F.pad(codes, (0, -codes.shape[1] % 64)).view(torch.int64).unflatten(1, (8, -1))
    return _transpose_bits(words, bits).view(torch.uint8)


def _unpack_bit_planes(planes: Tensor) -> Tensor:
    return _transpose_bits(planes.view(torch.int64), 8).flatten(1).view(torch.uint8)


def _transpose_bits(words: Tensor, bit_count: int) -> Tensor:
    """Move bit b < `bit_count` of each byte in row r of `words` (N, R, W) to bit r in row b."""
    shifts = torch.arange(8, device=words.device)[:, None]
    bits = (words[:, :, None] >> shifts[:bit_count]).bitwise_and_(LOWEST_BITS)
    return bits.bitwise_left_shift_(shifts[: words.shape[1], None]).sum(1)
