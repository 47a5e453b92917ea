"""Compile for an H100 every kernel that the launchers would launch, and print its resources.

Run as a script, because Triton chooses between compiler and interpreter on import. The argument
`hopper` selects the H100's tile sizes, instead of those that fit every GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from subcat_torch.ops.cuda import mixture, planes, qp, sift, tiling
from subcat_torch.ops.gmm import Mixture, Projection
from subcat_torch.ops.qp import BoxQP
from subcat_torch.ops.ragged import PackedImages
from subcat_torch.ops.sift_geometry import SiftGeometry

TYPES = {torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32", torch.int64: "*i64"}
TYPES |= {torch.float16: "*fp16", int: "i32", float: "fp32"}


def compile_kernel(kernel, *arguments, grid, warmup, **options):
    signature, constants, alignments = {}, {}, {}
    arguments += tuple(options.pop(name) for name in kernel.arg_names[len(arguments) :])
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = TYPES[value.dtype]
            alignments[(index,)] = [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = TYPES[type(value)]
    source = ASTSource(kernel, signature, constants, alignments)
    start = time.perf_counter()
    binary = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    seconds = round(time.perf_counter() - start, 1)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    report = {"kernel": kernel.__name__, "constants": constants, "shared": binary.metadata.shared}
    report |= {"registers": registers, "stack": stack, "wgmma": "wgmma" in binary.asm["ptx"]}
    print(json.dumps(report | {"seconds": seconds}))


def launch_all_kernels():
    sides = np.array([32])
    gray = PackedImages.from_sizes(torch.zeros(1024, 1), sides, sides)
    planes.smooth_planes(planes.resize_planes(gray, sides, sides), [1.0])
    geometry, corners = (
        SiftGeometry.from_convention("vlfeat", 6, 2),
        torch.zeros(4, dtype=torch.int64),
    )
    for dtype in (torch.float32, torch.float16):
        cells = sift.pool_planes(gray, geometry, dtype)
        sift.read_at(cells.values, corners, corners, geometry, 1e-5, dtype == torch.float16)
        for dimension_count in (64, 80):
            shape = 256, dimension_count
            codebook = Mixture(torch.ones(256), torch.ones(shape), torch.ones(shape))
            projection = Projection(torch.ones(128), torch.ones(128, dimension_count))
            mixture.prepare_kernel(codebook, projection)(torch.zeros(1, 8, 128, dtype=dtype))
    unprojected = Mixture(torch.ones(256), torch.ones(256, 64), torch.ones(256, 64))
    mixture.prepare_kernel(unprojected, None)(
        torch.zeros(1, 8, 64, dtype=torch.float16)
    )  # as in EM
    sift.read_ranges(cells, sides, sides, geometry, 1e-5, False)

    for size, rows in ((160, torch.zeros(1, 160, dtype=torch.int64)), (3760, None)):
        zeros = torch.zeros(1, size, dtype=torch.float64)
        qp.run_smo(BoxQP(zeros[None], rows, zeros, zeros, zeros), zeros, zeros, 1e-3, 10)


if __name__ == "__main__":
    JITFunction.run = compile_kernel
    if sys.argv[1:] == ["hopper"]:
        tiling.COMPACT = tiling.HOPPER
    launch_all_kernels()
