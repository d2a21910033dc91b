"""The kernels that are compiled for other vendors' GPUs: those in which models spend their time, and all variants."""

from functools import partial

from template_calls import CALLS, F16, F32, built, decode_attention, launches_of, paged_attention, planning_as

import opwright as ow
from opwright.check import trials
from opwright.check.on_device import OnDevice
from opwright.check.runner import Examiner
from opwright.check.selection import find_operators
from opwright.check.support import built_in
from opwright.check.variants import variant
from opwright.quant.samples import COMMON


def gated_projections(x, norm, gate, up):
    x = ow.rms_norm(x, norm)
    return ow.linear(x, gate), ow.linear(x, up)


def down_projection(gate, up, down, residual):
    return residual + ow.linear(ow.silu(gate) * up, down)


def _decode(heads, kv_heads, keys, width, dtype):
    return decode_attention, [((heads, 1, width), F32), *[((kv_heads, keys, width), dtype)] * 2, ((), "uint32")]


def _prefill(width, dtype):
    return partial(ow.attention, causal=True), [((32, 512, width), dtype), *[((8, 512, width), dtype)] * 2]


_COLD = ("map of float64", "merged maps", "transposing copy", "running sums", "selection", "split rows")
HOT = {
    **{name: call[:2] for name, call in CALLS.items() if name not in _COLD},
    **{
        f"{name} times {rows} rows": (ow.linear, [((rows, 4096), F32), ((14336, 4096), name)])
        for name in COMMON
        for rows in (2, 4, 8, 512)
    },
    "gate and up": (gated_projections, [((1, 4096), F32), ((4096,), F32), *[((14336, 4096), "q4_k")] * 2]),
    "down": (down_projection, [*[((1, 14336), F32)] * 2, ((4096, 14336), "q6_k"), ((1, 4096), F32)]),
    "dense gate and up": (gated_projections, [((1, 2048), F32), ((2048,), F32), *[((64, 2048), F16)] * 2]),
    **{f"dense matvec of {rows}": (ow.linear, [((rows, 4096), F32), ((14336, 4096), F16)]) for rows in (1, 4)},
    **{f"dense vecmat of {rows}": (ow.matmul, [((rows, 4096), F32), ((4096, 14336), F16)]) for rows in (1, 4)},
    "large matmul": (ow.matmul, [((4096, 4096), F32)] * 2),
    "decode over a short cache": _decode(32, 8, 512, 64, F16),
    "decode with wide heads": _decode(8, 4, 4096, 256, F16),
    "decode of many sequences": (
        paged_attention,
        [((32, 32, 1, 128), F16), *[((8, 65536, 128), F16)] * 2, ((32, 32), "int32"), ((32,), "int32")],
    ),
    **{f"prefill with heads of {width}": _prefill(width, F16) for width in (64, 256)},
    "layer norm": (ow.layer_norm, [((6304, 768), F16), *[((768,), F16)] * 2]),
    "softmax": (ow.softmax, [((4096, 4096), F16)]),
    "softmax of a vocabulary": (ow.softmax, [((512, 128256), F32)]),
    "depthwise convolution": (
        partial(ow.conv2d, padding=1, groups=128),
        [((8, 128, 56, 56), F16), ((128, 1, 3, 3), F16)],
    ),
}
EVERY = {**{name: CALLS[name][:2] for name in _COLD if "float64" not in name}, **HOT}


def kernels_of(name, capabilities):
    return built(launches_of(EVERY[name], planning_as(capabilities)))


def every_variant(capabilities):
    """A kernel for each variant of each template that the check's cases reach on such a device, with its name."""
    subject, operators = OnDevice(planning_as(capabilities)), find_operators(built_in())
    for name, trial in Examiner(subject, operators, seed=0).survey().items():
        launches = subject._plan(trials.call_of(operators[trial.operator], trial, 0)).launches
        yield name, next(launch for launch in launches if variant(launch) == name).build("kernel")
