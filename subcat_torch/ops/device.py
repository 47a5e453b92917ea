"""Asynchronous copies between the host and a GPU.

The copies go through pinned memory, which torch does not reuse until they complete, and are
enqueued on the device's current stream like any kernel. On a CPU these functions copy nothing.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: Tensor | NDArray, device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`, without blocking the host."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cpu" or not tensor.is_cpu or torch.compiler.is_compiling():
        return tensor.to(device)
    return _allocate_pinned(tensor.shape, tensor.dtype).copy_(tensor).to(device, non_blocking=True)


def concatenate_pinned(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate flat CPU tensors of one dtype in pinned memory, for a non-blocking upload."""
    buffer = _allocate_pinned([sum(part.numel() for part in parts)], parts[0].dtype)
    return torch.cat(list(parts), out=buffer)


class AsyncHostCopy:
    """A copy of `tensors` to the host, enqueued after the pending work on `device`."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device):
        self._tensors, self._event = list(tensors), None
        if device.type == "cuda":
            self._tensors = [
                _allocate_pinned(t.shape, t.dtype).copy_(t.detach(), non_blocking=True)
                for t in self._tensors
            ]
            self._event = torch.cuda.Event(blocking=True)  # sleep instead of spinning
            self._event.record(torch.cuda.current_stream(device))

    def is_complete(self) -> bool:
        """Return whether `wait` would return without blocking."""
        return self._event is None or self._event.query()

    def wait(self) -> list[Tensor]:
        """Return the host tensors, without waiting for later work on the device. Thread-safe."""
        if self._event is not None and not self.is_complete():
            self._event.synchronize()
        return self._tensors


def poll_async_results[State](
    steps: Iterable[tuple[State, Tensor]],
) -> Iterator[tuple[State, float]]:
    """Yield the steps of an iterative solver as their scalars reach the host.

    More steps are launched while a copy is pending, so steps after the one at which the caller
    stops must be harmless. The host blocks only when `steps` is exhausted.

    Args:
        steps: Pairs of a solver state and a scalar tensor, such as its residual.

    Yields:
        The same pairs in order, with each scalar as a float.
    """
    pending: deque[tuple[State, AsyncHostCopy]] = deque()

    def pop_completed() -> Iterator[tuple[State, float]]:
        while pending and pending[0][1].is_complete():
            state, copy = pending.popleft()
            yield state, float(copy.wait()[0])

    for state, scalar in steps:
        pending.append((state, AsyncHostCopy([scalar], scalar.device)))
        yield from pop_completed()
    if pending:
        pending[-1][1].wait()
        yield from pop_completed()


def run_until_converged(unconverged_flags: Iterable[Tensor]) -> bool:
    """Run an in-place solver that yields, after each step, whether it has yet to converge.

    Returns:
        True on convergence, and False if the solver reached its iteration limit first.
    """
    steps = ((None, flag) for flag in unconverged_flags)
    return any(not is_unconverged for _, is_unconverged in poll_async_results(steps))


def _allocate_pinned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=True)
