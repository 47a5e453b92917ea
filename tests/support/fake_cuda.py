"""A simulated cuda:0 that computes on the CPU, and rejects mixed devices as a GPU does.

It also lags behind the host as a GPU does: the target of an asynchronous download is invalid until
the simulated stream has reached the copy.
"""

import math
import threading
import weakref
from collections import Counter, deque
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

GPU = torch.device("cuda", 0)
GIB = 2**30
STREAM_LAG = 500  # calls
DEVICE_PROPERTIES = SimpleNamespace(shared_memory_per_block_optin=64 * 1024)
TENSOR_PROPERTIES = {"device": GPU, "is_cpu": False, "is_cuda": True}
MIXED_DEVICE_FUNCTIONS = {"copy_", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
# Functions that can copy between devices, with the index of their source argument.
COPY_SOURCE_INDICES = {"to": 0, "cpu": 0, "as_tensor": 0, "tensor": 0, "copy_": 1, "new_tensor": 1}
# Functions that convert values to Python, with their result if only shapes are tracked.
PLACEHOLDER_VALUES = {
    "item": 1,
    "tolist": [],
    "__bool__": True,
    "__float__": 1.0,
    "__int__": 1,
    "__index__": 1,
}

ALLOCATION_OPERATORS = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}
# On CUDA these read back a value, a size or an error code.
SYNCHRONIZING_OPERATORS = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"),
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "cholesky_inverse"),
}
INDEXING_OPERATORS = {"index", "index_put", "index_put_"}  # a mask as index calls nonzero


class DeviceMismatchError(AssertionError):
    """An operation that would fail on a GPU, because a tensor is on the wrong device."""


def is_on_gpu(value):
    return getattr(value, "is_fake_cuda", False)


class FakeCudaMode(TorchFunctionMode):
    """Tags the tensors that would be on the GPU. Like any torch mode, it covers one thread.

    Args:
        memory_bytes: The capacity that the device reports.
        metered: Whether `meter` also counts torch's operators and the allocated bytes.
        run_kernels: If False, Triton's kernels are counted but not run.
        shapes_only: Whether GPU tensors are meta tensors, so that workloads can have any size.
    """

    def __init__(self, memory_bytes=80 * GIB, metered=False, run_kernels=True, shapes_only=False):
        super().__init__()
        self.memory_bytes, self.meter = memory_bytes, GpuMeter()
        self._metered, self._shapes_only = metered, shapes_only
        self._run_kernels = run_kernels and not shapes_only
        self.enqueued_count, self._completed_count, self._pending_downloads = 0, 0, deque()
        self._lock = threading.Lock()

    def __enter__(self):
        self._exit_stack = stack = ExitStack()
        meter = self.meter
        replacements = {
            "device_count": lambda: 1,
            "get_device_name": lambda device: "fake",
            "get_device_capability": lambda device: (7, 5),  # without bfloat16
            "get_device_properties": lambda device: DEVICE_PROPERTIES,
            "mem_get_info": lambda device: (
                self.memory_bytes - meter.live_bytes,
                self.memory_bytes,
            ),
            "memory_reserved": lambda device: meter.live_bytes,
            "memory_allocated": lambda device: meter.live_bytes,
            "get_per_process_memory_fraction": lambda device: 1.0,
            "current_stream": lambda device: None,
            "Event": type("Event", (_FakeEvent,), {"mode": self}),
        }
        stack.enter_context(patch.multiple(torch.cuda, **replacements))
        # The self-check would fail on meta tensors, and otherwise add to the counts.
        stack.enter_context(patch("subcat_torch.ops.dispatch._passes_self_check", lambda _: True))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if find_spec("triton"):
            from triton.runtime.interpreter import InterpretedFunction

            launch = self._wrap_kernel_launch(InterpretedFunction.run)
            stack.enter_context(patch.object(InterpretedFunction, "run", launch))
        if self._metered:
            stack.enter_context(meter)
        return super().__enter__()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._exit_stack.close()

    def advance_stream(self, call_count=None):
        """Complete `call_count` calls, or all but the last STREAM_LAG, and return the total."""
        with self._lock:
            if call_count is None:
                call_count = self.enqueued_count - STREAM_LAG
            self._completed_count = max(self._completed_count, call_count)
            pending = self._pending_downloads
            while pending and pending[0][0] <= self._completed_count:
                _, target, values = pending.popleft()
                target[...] = values
            return self._completed_count

    def _wrap_kernel_launch(self, run):
        def launch_kernel(kernel, *arguments, **options):
            with torch._C.DisableTorchFunction():
                tensors = [value for value in arguments if isinstance(value, Tensor)]
                if not all(map(is_on_gpu, tensors)):
                    raise DeviceMismatchError(f"{kernel.fn.__name__} got a CPU tensor.")
                assert min(options["grid"]) > 0 and max((0, *options["grid"][1:])) < 2**16
                self.enqueued_count += 1
                self.meter.record_kernel(kernel.fn.__name__)
                if self._run_kernels:
                    run(kernel, *arguments, **options)

        return launch_kernel

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if args and is_on_gpu(args[0]):
            if name == "__get__" and function.__self__.__name__ in TENSOR_PROPERTIES:
                return TENSOR_PROPERTIES[function.__self__.__name__]
            if name in ("numpy", "__array__"):
                if not kwargs.get("force"):
                    raise DeviceMismatchError("numpy() got a GPU tensor.")
                self.meter.counts.update(["downloads", "syncs"])
                return function(*args, **kwargs).copy()
            if name == "interpolate" and kwargs.get("antialias"):
                _check_resize_shared_memory(args[0], kwargs["size"])
            if name in PLACEHOLDER_VALUES:
                self.meter.counts["syncs"] += 1
                return PLACEHOLDER_VALUES[name] if self._shapes_only else function(*args, **kwargs)
        if name == "__set__":
            if function.__self__.__name__ == "data":  # as in Module.to
                args[0].is_fake_cuda = is_on_gpu(args[1])
            return function(*args)
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        return self._call_function(function, name, args, dict(kwargs))

    def _call_function(self, function, name, args, kwargs):
        is_pinned, leaves = kwargs.pop("pin_memory", False), tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        requested_types = [torch.device(leaf).type for leaf in leaves if _is_device(leaf)]
        if name == "cpu" or requested_types:
            on_gpu = requested_types == ["cuda"]
            device = "meta" if on_gpu and self._shapes_only else "cpu"
            args, kwargs = tree_map(lambda v: device if _is_device(v) else v, (args, kwargs))
        elif name == "copy_":
            on_gpu = is_on_gpu(args[0])
        elif name == "to" and len(tensors) == 2:  # to the device and dtype of another tensor
            on_gpu = is_on_gpu(tensors[1])
        else:
            on_gpu = any(map(is_on_gpu, tensors))
            if on_gpu and name not in MIXED_DEVICE_FUNCTIONS:
                _check_same_device(name, args, tensors)
        self.enqueued_count += on_gpu
        if name in COPY_SOURCE_INDICES and is_on_gpu(args[COPY_SOURCE_INDICES[name]]) != on_gpu:
            result = self._transfer_tensor(function, name, args, kwargs, is_upload=on_gpu)
        else:
            if on_gpu and name in ("__getitem__", "__setitem__") and _uploads_operands(args):
                self.meter.counts["syncs"] += 1
            with self.meter.track_call(on_gpu, name, args):
                result = function(*args, **kwargs)
        for output in tree_leaves(result):
            if isinstance(output, Tensor) and not any(output is tensor for tensor in tensors):
                output.is_fake_cuda, output.is_fake_pinned = on_gpu, is_pinned
                if on_gpu and self._metered:
                    self.meter.track_storage(output)
        return result

    def _transfer_tensor(self, function, name, args, kwargs, is_upload):
        source = args[COPY_SOURCE_INDICES[name]]
        host_tensor = source if is_upload else args[0]
        self.meter.counts["uploads" if is_upload else "downloads"] += 1
        if not (kwargs.get("non_blocking") and getattr(host_tensor, "is_fake_pinned", False)):
            self.meter.counts["syncs"] += 1
        elif not is_upload:
            self.enqueued_count += 1
            values = 0 if self._shapes_only else source.numpy().copy()
            self._pending_downloads.append((self.enqueued_count, host_tensor.numpy(), values))
            return host_tensor.fill_(torch.nan if host_tensor.is_floating_point() else 0)
        if self._shapes_only and not is_upload:
            return torch.zeros_like(source, device="cpu")
        result = function(*args, **kwargs)
        return result if name == "copy_" else result.clone()


class GpuMeter(TorchDispatchMode):
    """Counts the simulated GPU's work, below torch's composite functions.

    Attributes:
        counts: "launches" are Triton kernels and the operators that are neither views nor
            allocations; on a real GPU a few operators launch several kernels. "syncs" block the
            host until the stream is empty, and "event_waits" only until an earlier point in it.
            "uploads" and "downloads" are transfers.
        kernel_counts: The launches of each Triton kernel.
        live_bytes: The size of the GPU tensors that are allocated now.
        peak_bytes: Its maximum so far.
    """

    def __init__(self):
        super().__init__()
        self.counts, self.kernel_counts = Counter(), Counter()
        self.live_bytes = self.peak_bytes = 0
        self._storage_ids, self._is_gpu_call, self._ignore_syncs = set(), False, False

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # otherwise torch imports its compiler, which takes seconds

    def measure_counts(self, function, *args, **kwargs):
        """Call `function`, and return the counts that it adds."""
        before = self.counts.copy()
        function(*args, **kwargs)
        return self.counts - before

    def record_kernel(self, name):
        self.kernel_counts[name] += 1
        self.counts["launches"] += 1

    @contextmanager
    def track_call(self, on_gpu, name, args):
        # With a class count, one_hot checks its values only on a CPU.
        self._is_gpu_call, self._ignore_syncs = on_gpu, name == "one_hot" and len(args) > 1
        try:
            yield
        finally:
            self._is_gpu_call = False

    def track_storage(self, tensor):
        storage = tensor.untyped_storage()
        if (storage_id := id(storage)) not in self._storage_ids:
            self._storage_ids.add(storage_id)
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._release_storage, storage_id, storage.nbytes())

    def _release_storage(self, storage_id, byte_count):
        self._storage_ids.remove(storage_id)
        self.live_bytes -= byte_count

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not self._is_gpu_call or operator.is_view:
            return result
        name = operator.overloadpacket.__name__
        has_mask = name in INDEXING_OPERATORS and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if (name in SYNCHRONIZING_OPERATORS or has_mask) and not self._ignore_syncs:
            self.counts["syncs"] += 1
        if name not in ALLOCATION_OPERATORS:
            self.counts["launches"] += 1
        for output in tree_leaves(result):
            if isinstance(output, Tensor):
                self.track_storage(output)
        return result


class _FakeEvent:
    mode: FakeCudaMode

    def __init__(self, blocking=False):
        self._call_count = 0

    def record(self, stream):
        self._call_count = self.mode.enqueued_count

    def query(self):
        return self.mode.advance_stream() >= self._call_count

    def synchronize(self):
        self.mode.meter.counts["event_waits"] += 1
        self.mode.advance_stream(self._call_count)


def _is_device(value):
    return isinstance(value, torch.device) or (
        isinstance(value, str) and value.startswith(("cpu", "cuda"))
    )


def _check_resize_shared_memory(images, size):
    """CUDA's antialiased resize keeps a warp's filter weights in 48 kB of shared memory."""
    rows, columns = (2 * math.ceil(a / b) + 1 for a, b in zip(images.shape[2:], size, strict=True))
    if (33 * rows + 32 * columns) * images.element_size() > 48 * 1024:
        raise RuntimeError("Too much shared memory required")


def _uploads_operands(args):
    """Return whether indexing copies its indices, or an assigned scalar, from pageable memory."""
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    indices = [part for part in parts if not isinstance(part, int | slice | type(...) | None)]
    has_integer_indices = any(is_on_gpu(part) and part.dtype != torch.bool for part in indices)
    is_value_on_host = not all(map(is_on_gpu, args[2:]))
    return not all(map(is_on_gpu, indices)) or (has_integer_indices and is_value_on_host)


def _check_same_device(name, args, tensors):
    if name in ("__getitem__", "__setitem__") and is_on_gpu(args[0]):
        tensors = [
            value for value in args[2:] if isinstance(value, Tensor)
        ]  # CPU indices are valid
    if any(tensor.ndim and not is_on_gpu(tensor) for tensor in tensors):
        raise DeviceMismatchError(f"{name} got both CPU and GPU tensors.")
