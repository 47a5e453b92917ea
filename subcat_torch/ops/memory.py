"""Memory budgets for computations that proceed in blocks."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

# Several blocks are allocated at once, and the allocator's cache is fragmented.
FREE_MEMORY_DIVISOR = 4
MAX_BLOCK_BYTES = 2**32  # larger blocks would save few kernel launches
CPU_CACHE_BYTES = 2**24
TEMPORARY_COUNT = 4  # of intermediate tensors as large as a block
PROCESS_CGROUP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")  # cgroup v2


def compute_block_length(
    device: torch.device, item_bytes: int, max_length: int | None = None
) -> int:
    """Return the number of items to process at once, at least 1. Does not synchronize.

    Args:
        device: The device that processes the block. Only a GPU's free memory is queried, and not
            while compiling.
        item_bytes: Memory per item, temporaries included.
        max_length: Upper bound of the result. On a CPU it is the result.
    """
    if max_length is not None and device.type == "cpu":
        return max(1, max_length)
    length = _compute_block_bytes(device) // item_bytes
    return max(1, length if max_length is None else min(length, max_length))


def compute_cpu_cache_length(device: torch.device, item_bytes: int) -> int:
    """Return a block length for several passes over each block, which fits a CPU's cache.

    `item_bytes` excludes temporaries. On a GPU the limit is that of `compute_block_length`.
    """
    if device.type == "cpu":
        return max(1, CPU_CACHE_BYTES // item_bytes)
    return compute_block_length(device, TEMPORARY_COUNT * item_bytes)


def get_total_memory(device: torch.device) -> int:
    """Return the bytes of memory of `device`, within the limit of a container or a Slurm job."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        process_cgroup = Path(PROCESS_CGROUP_FILE.read_text().rpartition("0::/")[2].strip())
        for cgroup in (process_cgroup, *process_cgroup.parents):
            with suppress(OSError, ValueError):  # without a limit the file contains "max"
                limits.append(int((CGROUP_ROOT / cgroup / "memory.max").read_text()))
    return min(limits)


def _compute_block_bytes(device: torch.device) -> int:
    if device.type != "cuda" or torch.compiler.is_compiling():
        return MAX_BLOCK_BYTES
    if device.index is None:  # get_per_process_memory_fraction requires an index
        device = torch.device("cuda", torch.cuda.current_device())
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    allowed_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(device))
    usable_bytes = min(free_bytes + torch.cuda.memory_reserved(device), allowed_bytes)
    budget = max(1, (usable_bytes - torch.cuda.memory_allocated(device)) // FREE_MEMORY_DIVISOR)
    # A power of two, so that block lengths, and hence rounding errors, rarely vary between runs.
    return min(MAX_BLOCK_BYTES, 1 << (budget.bit_length() - 1))
