"""Each operator means what it does in ggml and in PyTorch. OPWRIGHT_TEST_LIBGGML is the path of a libggml."""

import os
import warnings
from functools import cache, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from meaning import calls_of, compared

from opwright.check.peers import ggml
from opwright.check.peers.ggml_library import Library
from opwright.ops.definition import OPERATORS, case, data, literal
from opwright.quant.formats import FORMATS

LIBGGML = os.environ.get("OPWRIGHT_TEST_LIBGGML")
needs_ggml = pytest.mark.skipif(not LIBGGML, reason="left out: OPWRIGHT_TEST_LIBGGML is not set")
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="left out: PyTorch is not installed")

ROWS = """
ABS ACC ADD ADD1 ADD_ID ARANGE ARGMAX ARGSORT CEIL CLAMP COL2IM_1D CONCAT CONT CONV_1D_DW CONV_2D CONV_2D_DW CONV_3D
CONV_TRANSPOSE_1D CONV_TRANSPOSE_2D COS COUNT_EQUAL CPY CROSS_ENTROPY_LOSS CROSS_ENTROPY_LOSS_BACK CUMSUM DIAG DIV DUP
ELU EXP EXPM1 FILL FLASH_ATTN_EXT FLOOR GATED_DELTA_NET GATED_LINEAR_ATTN GEGLU GEGLU_ERF GEGLU_QUICK GELU GELU_ERF
GELU_QUICK GET_ROWS GET_ROWS_BACK GROUP_NORM HARDSIGMOID HARDSWISH IM2COL IM2COL_3D L2_NORM LEAKY_RELU LOG MEAN MUL
MUL_MAT MUL_MAT_ID NEG NORM OPT_STEP_ADAMW OPT_STEP_SGD OUT_PROD PAD PAD_REFLECT_1D POOL_1D POOL_2D REGLU RELU REPEAT
REPEAT_BACK RMS_NORM RMS_NORM_BACK ROLL ROPE ROPE_BACK ROUND RWKV_WKV6 RWKV_WKV7 SCALE SET SET_ROWS SGN SIGMOID SILU
SILU_BACK SIN SOFTPLUS SOFT_MAX SOFT_MAX_BACK SOLVE_TRI SQR SQRT SSM_CONV SSM_SCAN STEP SUB SUM SUM_ROWS SWIGLU
SWIGLU_CLAMP SWIGLU_OAI TANH TIMESTEP_EMBEDDING TOP_K TRI TRUNC UPSCALE XIELU
""".split()  # noqa: SIM905
#: Tolerances for the rows that ggml computes more coarsely than their dtypes suggest.
COARSE = {
    **dict.fromkeys(("GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK"), 1e-3),  # from float16 tables
    "CONV_1D_DW": 2e-3,  # through float16 patches
    "UPSCALE": 2e-4,  # float32 coordinates
    "ROPE": 1e-3,  # float32 angles
    "ROPE_BACK": 1e-3,
}
#: What PyTorch has no operator for.
NOT_IN_TORCH = {
    "add_id", "dequantize", "fdim", "gated_delta_net", "gated_linear_attn", "mul_mat_id", "quantize", "rope",
    "rwkv_wkv6", "rwkv_wkv7", "sample", "ssm_scan", "swiglu_oai", "timestep_embedding", "xielu",
}  # fmt: skip
NOT_IN_TORCH |= {"deform_conv", "nms", "roi_align", "roi_pool"}  # torchvision has these
NOT_IN_TORCH |= {"ssm_conv_update"}  # it has no slots
NOT_IN_TORCH |= {"random_bits", "random_normal", "random_uniform", "route_experts"}
NOT_IN_TORCH |= {"conv_integer", "dequantize_linear", "dynamic_quantize_linear", "matmul_integer", "quantize_linear"}


def f32(*shape, **options):
    return data(*shape, dtype="float32", **options)


def ints(*shape, below):
    return data(*shape, dtype="int32", within=(0, below))


_HEADS, _AT = f32(5, 2, 32), ints(5, below=200)
_SECTIONS = partial(case, _HEADS, ints(4, 5, below=200), style="halves")
_YARN = partial(case, _HEADS, _AT, scale=0.25, yarn_context=512)
#: Calls in the form that the other libraries take, beside the operators' own cases.
MORE = {
    "add_id": [case(f32(3, 2, 9), f32(4, 9), ints(3, 2, below=4))],
    "attention": [
        case(
            f32(6, 3, 32),
            *[data(2, 9, 32, dtype=dtype)] * 2,
            mask=data(3, 9, dtype="float16"),
            max_bias=8.0,
            sinks=f32(6),
            softcap=2.0,
        )
        for dtype in ("float32", "q8_0")
    ]
    + [case(f32(4, 40, 128), f32(2, 200, 128), f32(2, 200, 128), causal=True, length=literal(150, "int32"))],
    "avg_pool1d": [case(f32(2, 20), 3, 2, 1, count_include_pad=False)],
    "avg_pool2d": [case(f32(2, 9, 20), (3, 4), (2, 3), (1, 2), count_include_pad=True)],
    "conv1d": [case(f32(2, 6, 20), f32(6, 1, 3), f32(6), 2, 1, 2, 6)],
    "conv2d": [case(f32(2, 3, 9, 14), f32(4, 3, 2, 3), f32(4), (1, 2), (2, 1), (3, 2))],
    "conv_transpose1d": [case(f32(1, 4, 9), f32(4, 3, 5), f32(3), 3, 2, 1)],
    "conv_transpose2d": [case(f32(1, 4, 5, 6), data(4, 3, 2, 3), f32(3), 2, (0, 1), (0, 1)).only("float32", "float16")],
    "copy": [case(f32(5, 7))],
    "count_equal": [case(ints(3, 50, below=3), ints(3, 50, below=3))],
    "fma": [case(f32(3, 9), 1.5, -2.0)],
    "fold": [case(f32(1, 12, 7), 20, 4, 1, 1, 3)],
    "gated_delta_net": [
        case(
            *[f32(2, 3, 2, 16, within=(-0.4, 0.4))] * 2,
            f32(2, 3, 4, 16),
            f32(2, 3, 4, 16, within=(-1, 0)),
            f32(2, 3, 4, within=(0, 1)),
            f32(2, 4, 16, 16),
        )
    ],
    "heaviside": [case(f32(3, 20), 0.0)],
    "max_pool2d": [case(f32(2, 9, 20), (3, 4), (2, 3), (1, 2))],
    "mul_mat_id": [
        case(f32(3, slots, 256), data(4, 16, 256, dtype=dtype), literal([[0, 3], [2, 1], [3, 2]], "int32"))
        for slots, dtype in ((1, "float32"), (2, "float32"), (1, "q4_k"))
    ],
    "put_along_axis": [
        case(f32(2, 4, 5, 8, state=True), literal([[[[4], [0]], [[1], [3]]]], "int32"), f32(2, 4, 2, 8), 2)
    ],
    "rope": [
        case(_HEADS, _AT, dims=8, offset=4),
        case(_HEADS, _AT, style="halves", magnitude=1.5, backward=True),
        _YARN(yarn_betas=(16.0, 2.0), yarn_mix=0.7),
        _YARN(yarn_truncate=False),
        _SECTIONS(sections=(5, 4, 4, 3)),
        _SECTIONS(sections=(6, 4, 3, 3), sectioning="interleaved", backward=True),
        _SECTIONS(sections=(8, 8, 0, 0), sectioning="vision"),
    ],
    "softmax_back": [case(f32(3, 20), f32(3, 20), scale=0.3)],
    "ssm_scan": [
        case(f32(2, 3, 4, 8), f32(2, 3, 4), f32(4, within=(-2, 0)), f32(2, 3, 2, 16), f32(2, 3, 2, 16), snapshots=3)
    ],
    "tril": [case(f32(2, 6, 6), -1)],
    "triu": [case(f32(2, 6, 6), 1)],
}


def _rounds_a_ratio(x, size, mode="nearest", **_):
    """Whether a float32 ratio picks another element than the exact one."""
    size = np.atleast_1d(size)
    pairs = ((n, m, np.arange(m)) for n, m in zip(x.data.shape[-len(size) :], size.tolist()) if m and n)
    return mode == "nearest" and any(
        np.any(np.float32(i) / (np.float32(m) / n) // 1 != i * n // m) for n, m, i in pairs
    )


#: Calls on which a library's rounding leaves nothing to compare. `opwright check --against` reports them as failed.
BEYOND_GGML = {
    "expm1": lambda x: x.data.values is not None,  # it is exp(x) - 1, and these reach far below its rounding
    "attention": lambda q, k, v, **_: (q.dtype, v.dtype, v.data.shape[-1]) == ("float32", "float16", 128),  # f16 sums
    "interpolate": lambda x, size, mode="nearest", *_, **__: (
        _rounds_a_ratio(x, size, mode) or (mode == "bicubic" and max(x.data.shape) > 512)  # float32 coordinates
    ),
    "quantize": lambda x, dtype: dtype.endswith("_k") and x.data.values is not None,  # it clips outliers further
    "rope": lambda x, positions, **_: np.abs(positions.elements.astype(float)).max(initial=0) > 5000,
}
BEYOND_TORCH = {
    "cast": lambda x, dtype, *_, **__: (x.dtype, dtype) == ("float64", "float16"),  # it rounds twice
    "gelu": lambda x, *_, **__: x.data.values is not None,  # 1 + erf(x) cancels in the far tail
    "prod": lambda x, *_, **__: x.dtype == "float16" and x.data.values is not None,  # it overflows on the way
}


def within_reach(name, beyond):
    calls = calls_of(name, MORE.get(name, ()))
    return (call for call in calls if name not in beyond or not beyond[name](*call.args, **call.kwargs))


@cache
def libggml():
    return Library(Path(LIBGGML))


def with_ggml(library, name):
    """The agreement, and the rows that ggml computed for it."""
    rows, library.rows = set(), set()

    def coarser(call):
        ran, library.rows = library.rows, set()
        rows.update(ran)
        if name == "attention" and call.args[1].quantized:
            return 2e-2  # it rounds the queries to 8 bits too
        return max((COARSE.get(row, 0) for row in ran), default=0)

    return compared(ggml.subject(library), within_reach(name, BEYOND_GGML), coarser), rows


def with_torch(name):
    import torch

    from opwright.check.peers import pytorch

    coarse = 2e-4 * (name == "interpolate")  # its coordinates are float32
    # On Xeons with AMX, oneDNN never finishes building one of ssm_conv's depthwise convolutions.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return compared(pytorch.subject(), within_reach(name, BEYOND_TORCH), lambda call: coarse)


def built_in():
    return {name: each for name, each in OPERATORS.items() if each.__module__.startswith("opwright.")}


def test_the_operators_claim_exactly_the_107_rows():
    assert len(set(ROWS)) == 107
    assert {row for each in built_in().values() for row in each.definition.ggml} == set(ROWS)
    assert {name for name, each in built_in().items() if each.definition.ggml} <= ggml.FUNCTIONS.keys()


@needs_ggml
@pytest.mark.parametrize("name", ggml.FUNCTIONS)
def test_each_row_runs_in_ggml_and_means_the_same(name):
    found, rows = with_ggml(libggml(), name)
    assert not found.disagreements
    missed = set(OPERATORS[name].definition.ggml) - rows
    lacking = sorted(reason for reason in found.refusals if reason.startswith("it has no ggml_"))
    if lacking and not libggml().recent:
        warnings.warn(
            f"left out: {' '.join(missed) or 'options of ' + name} ({libggml().version}: {'; '.join(lacking)})",
            stacklevel=1,
        )
    else:
        assert found.agreed and not missed, found.refusals


@needs_ggml
@pytest.mark.parametrize("dtype", FORMATS)
def test_each_block_format_means_the_same_in_ggml(dtype):
    if not libggml().decodes(dtype):
        pytest.skip(f"left out: {dtype}, which {libggml().version} lacks")
    w, subject = data(16, 512, dtype=dtype), ggml.subject(libggml())
    for name, call in {"dequantize": case(w), "linear": case(f32(3, 512, special=False), w).only("float32")}.items():
        found = compared(subject, list(calls_of(name, [call], own=False)))
        assert found.agreed and not found.disagreements


@needs_torch
def test_every_other_operator_has_an_adapter_for_torch():
    from opwright.check.peers import pytorch

    assert built_in().keys() - pytorch.FUNCTIONS.keys() == NOT_IN_TORCH


@needs_torch
@pytest.mark.parametrize("name", sorted(built_in().keys() - NOT_IN_TORCH))
def test_each_operator_means_the_same_in_torch(name):
    found = with_torch(name)
    assert found.agreed and not found.disagreements, found.refusals


@pytest.mark.parametrize("peer", ["ggml", pytest.param("pytorch", marks=needs_torch)])
def test_the_manual_lists_each_deliberate_difference(peer):
    lines = (Path(__file__).parents[2] / "docs" / "checking.md").read_text().lower().splitlines()
    for name, differences in import_module(f"opwright.check.peers.{peer}").DIFFERENCES.items():
        for difference in differences:
            assert any(f"`{name}`" in line and difference.text.lower() in line for line in lines), (
                name,
                difference.text,
            )


@needs_ggml
@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        (
            "gelu",
            lambda right, graph, x, approximate="none": right(
                graph, x, "tanh" if approximate == "quick" else approximate
            ),
        ),
        (
            "gelu",
            lambda right, graph, x, approximate="none": right(graph, x, "none" if approximate == "tanh" else "tanh"),
        ),
        ("rms_norm", lambda right, graph, x, weight=None, eps=1e-6: right(graph, x, weight, eps + 1e-3)),
        ("rope", lambda right, graph, *args, **options: right(graph, *args, **options | {"yarn_mix": 1.0})),
        ("attention", lambda right, graph, *args, **options: right(graph, *args, **options | {"sinks": None})),
        ("conv1d", lambda right, graph, x, w, *args, **options: right(graph, x, w[..., ::-1].copy(), *args, **options)),
        ("argsort", lambda right, graph, x, axis=-1, descending=False: right(graph, x, axis)),
    ],
)
def test_a_slightly_wrong_meaning_is_beyond_the_tolerance(monkeypatch, name, wrong):
    right = ggml.FUNCTIONS[name]
    monkeypatch.setitem(ggml.FUNCTIONS, name, wraps(right)(partial(wrong, right)))  # its signature says what it takes
    assert with_ggml(libggml(), name)[0].disagreements
