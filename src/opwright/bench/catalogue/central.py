"""The sizes of the ceilings and of the central operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opwright.bench.workloads import (
    Entry,
    Workload,
    copy,
    gather,
    interpolate,
    matmul,
    matvec,
    overhead,
    pad_reflect_1d,
    row_sums,
    softmax,
)


def _sized(describe: Callable[..., Workload], cpu: tuple[Any, ...], gpu: tuple[Any, ...]) -> Entry:
    return Entry([describe("float32", *cpu)], [describe(dtype, *gpu) for dtype in ("float32", "float16")])


_IMAGES = ((1, 64, 256, 256), (512, 512)), ((8, 64, 256, 256), (512, 512))
_STREAMS = (8192, 4096), (65536, 4096)

#: A ceiling is the best rate that any contender reaches on any of its workloads.
CEILINGS = {
    "copy": Entry(*([copy("float32", shape)] for shape in _STREAMS)),
    "read": Entry(*([matvec("float32", shape), row_sums("float32", shape)] for shape in _STREAMS)),
    "matrix": Entry([matmul("float32", 2048)], [matmul("float16", 8192)]),
}
CENTRAL = {
    "bilinear": _sized(partial(interpolate, "bilinear"), *_IMAGES),
    "bicubic": _sized(partial(interpolate, "bicubic"), *_IMAGES),
    "softmax": _sized(softmax, ((32, 512, 512),), ((32, 2048, 2048),)),
    "pad_reflect_1d": _sized(pad_reflect_1d, ((64, 80, 3000), 200), ((512, 80, 3000), 200)),
    # On a GPU, mode="raise" would synchronise with the host after each call, which no peer does.
    "gather": _sized(gather, ((50000, 768), 8192, "raise"), ((200000, 768), 131072, "zero")),
    # A GPU's GEMM ceiling is measured on tensor cores in float16, so it does not apply to float32.
    "matmul": Entry(
        [matmul("float32", 1024)],
        [matmul("float32", 4096, ceiling=""), matmul("float16", 4096), matmul("bfloat16", 4096)],
    ),
    "overhead": Entry([overhead("float32")], [overhead("float32")]),
}
