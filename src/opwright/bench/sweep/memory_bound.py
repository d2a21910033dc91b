"""Random reductions, and random operators that mostly move memory."""

from collections.abc import Callable

import numpy as np

from opwright.bench.pool import Operand
from opwright.bench.sweep.drawing import BF16, F16, F32, Draw, Drawn, describe
from opwright.bench.verify import decoded
from opwright.bench.workloads import Array, Box, Node

#: A longer sum could overflow float16.
_LONGEST_F16_SUM = 1 << 24
_ONNX_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax"}


def _rows(d: Draw, dtype: str, transposed: float = 0.0) -> Operand:
    return d.matrix(dtype, (d.count(64, 262144), d.width()), transposed, sliced=0.15)


def _maps(d: Draw, dtype: str, channels_last: float = 0.0) -> Operand:
    side = d.extent(14, 512, (14, 28, 56, 64, 112, 128, 256))
    shape = (d.count(1, 128), d.extent(16, 512, (32, 64, 128, 256, 320, 512)), side + (side == 1), side + (side == 1))
    return Operand(dtype, shape, (0, 2, 3, 1) if d.chance(channels_last) else ())


def _along_an_axis(d: Draw) -> Drawn:
    operator = d.pick({"sum": 4, "mean": 2, "max": 2, "argmax": 1, "var": 1})
    dtype = d.dtype()
    kind = d.pick({"rows": 3, "short rows": 1, "long rows": 1, "columns": 2, "middle": 2, "all": 1})
    x = _rows(d, dtype, transposed=0.1)
    axis = 0 if kind == "columns" else 1
    if kind == "short rows":
        x = Operand(dtype, (d.count(16384, 1 << 23), d.extent(4, 128)))
    elif kind == "long rows":
        x = Operand(dtype, (d.count(2, 512), d.extent(32768, 1 << 22)))
    elif kind == "middle":
        x = Operand(dtype, (d.count(2, 512), d.extent(8, 4096), d.extent(64, 16384)))
    elif kind == "all":
        x = Operand(dtype, (d.extent(1 << 18, 1 << 27),))
        axis = 0
    if operator == "sum" and dtype == F16 and x.shape[axis] > _LONGEST_F16_SUM:
        operator = "mean"
    names = "abc"[: len(x.shape)]
    kept = x.shape[:axis] + x.shape[axis + 1 :]
    formulas = {"max": lambda torch, x: x.amax(axis), "var": lambda torch, x: x.var(axis, correction=0)}
    graphs = {name: [Node(node, ["x0", np.array([axis])], {"keepdims": 0})] for name, node in _ONNX_REDUCTIONS.items()}
    graphs["argmax"] = [Node("ArgMax", ["x0"], {"axis": axis, "keepdims": 0})]
    return describe(
        operator,
        [x],
        Operand("int64" if operator == "argmax" else dtype, kept),
        (*(1 for _ in kept[1:]), 2 if kind == "long rows" else 16)[: len(kept)],
        f"{names}->{names.replace(names[axis], '')}",
        {"axis": axis},
        torch=formulas.get(operator, lambda torch, x: getattr(x, operator)(axis)),
        onnx=graphs.get(operator, ()),
    )


def _softmax(d: Draw) -> Drawn:
    operator = d.pick({"softmax": 3, "log_softmax": 1})
    width = d.extent(32, 262144, (64, 197, 512, 1024, 2048, 4096, 32000, 50257, 128256))
    x = Operand(d.dtype(), (d.count(8, 1 << 20), width))
    return describe(
        operator,
        [x],
        x,
        (4, 0),
        "ab->ab",
        torch=lambda torch, x: getattr(torch, operator)(x, -1),
        onnx=[Node("Softmax" if operator == "softmax" else "LogSoftmax", ["x0"])],
    )


def _norm(d: Draw) -> Drawn:
    x = _rows(d, d.dtype())
    row = Operand(x.dtype, x.shape[1:])
    if d.chance(0.5):
        return describe(
            "rms_norm",
            [x, row],
            x,
            (8, 0),
            "ab,b->ab",
            torch=lambda torch, x, weight: torch.nn.functional.rms_norm(x, row.shape, weight, 1e-6),
            onnx=[Node("RMSNormalization", ["x0", "x1"], {"epsilon": 1e-6})],
        )
    return describe(
        "layer_norm",
        [x, row, row],
        x,
        (8, 0),
        "ab,b,b->ab",
        torch=lambda torch, x, weight, bias: torch.nn.functional.layer_norm(x, row.shape, weight, bias),
        onnx=[Node("LayerNormalization", ["x0", "x1", "x2"])],
    )


def _running_sums(d: Draw) -> Drawn:
    x = _rows(d, F32)  # PyTorch's 16-bit running sums would fail the check
    axis = d.pick({1: 3, 0: 1})
    return describe(
        "cumsum",
        [x],
        x,
        (8, 0) if axis else (0, 8),
        "ab->ab",
        {"axis": axis},
        torch=lambda torch, x: x.cumsum(axis),
        onnx=[Node("CumSum", ["x0", np.array(axis)])],
    )


def _unary(d: Draw) -> Drawn:
    operator = d.pick({"relu": 1, "gelu": 2, "silu": 2, "tanh": 1, "exp": 1})
    x = _rows(d, d.dtype(), transposed=0.1)
    silu = [Node("Sigmoid", ["x0"]), Node("Mul", ["x0", "y0"])]
    return describe(
        operator,
        [x],
        x,
        (8, 0),
        "ab->ab",
        torch=lambda torch, x: getattr(torch.nn.functional if operator in ("gelu", "silu") else torch, operator)(x),
        onnx=silu if operator == "silu" else [Node(operator.title(), ["x0"])],
    )


def _binary(d: Draw) -> Drawn:
    operator = d.pick({"add": 2, "multiply": 1})
    kind = d.pick({"alike": 3, "row": 2, "column": 1, "channel": 2})
    a = _maps(d, d.dtype(), channels_last=0.4) if kind == "channel" else _rows(d, d.dtype())
    shapes = {"row": (1, a.shape[1]), "column": (a.shape[0], 1), "channel": (1, a.shape[1], 1, 1)}
    b = d.matrix(a.dtype, a.shape, transposed=0.2) if kind == "alike" else Operand(a.dtype, shapes[kind])
    names = "abcd"[: len(a.shape)]
    return describe(
        operator,
        [a, b],
        a,
        (1, 4, 8, 0) if kind == "channel" else (8, 0),
        f"{names},{names}->{names}",
        torch=lambda torch, a, b: a + b if operator == "add" else a * b,
        onnx=[Node("Add" if operator == "add" else "Mul", ["x0", "x1"])],
    )


def _cast(d: Draw) -> Drawn:
    source, target = d.pick({(F32, F16): 1, (F32, BF16): 1, (F16, F32): 1, (BF16, F32): 1})
    x = _rows(d, source)
    return describe(
        "cast",
        [x],
        Operand(target, x.shape),
        (8, 0),
        lambda box, x: decoded(x[box]),
        {"dtype": target},
        torch=lambda torch, x: x.to(getattr(torch, target)),
    )


def _permuted_copy(d: Draw) -> Drawn:
    dtype = d.dtype()
    matrix = d.matrix(dtype, (d.extent(256, 32768), d.extent(256, 32768)), transposed=1)
    heads = Operand(
        dtype, (d.count(1, 64), d.among((8, 12, 32)), d.count(64, 8192), d.among((64, 80, 128))), (0, 2, 1, 3)
    )
    x = {"matrix": matrix, "heads": heads, "maps": _maps(d, dtype, 1)}[d.pick({"matrix": 2, "heads": 1, "maps": 1})]
    return describe(
        "copy",
        [x],
        x,
        (1, 4, 8, 0) if len(x.shape) == 4 else (8, 0),
        lambda box, x: decoded(x[box]),
        exact=True,
        torch=lambda torch, x: x.clone(memory_format=torch.contiguous_format),
    )


def _concatenate(d: Draw) -> Drawn:
    a = _rows(d, d.dtype())
    b = Operand(a.dtype, (a.shape[0], d.width()))
    return describe(
        "concatenate",
        [a, b],
        Operand(a.dtype, (a.shape[0], a.shape[1] + b.shape[1])),
        (8, 0),
        "ax,ay->az",
        call=lambda function, a, b: function([a, b], axis=1),
        exact=True,
        torch=lambda torch, a, b: torch.cat([a, b], 1),
        onnx=[Node("Concat", ["x0", "x1"], {"axis": 1})],
    )


def _pad(d: Draw) -> Drawn:
    mode = d.pick({"constant": 1, "reflect": 1})
    if d.chance(0.5):
        x = _maps(d, d.dtype())
        pads = [(0, 0), (0, 0), *[(min(d.among((1, 2, 3)), x.shape[2] - 1),) * 2] * 2]
    else:
        x = Operand(d.dtype(), (d.count(1, 512), d.shrunk(d.among((80, 128))), d.extent(1000, 16000, (3000,))))
        pads = [(0, 0), (0, 0), (d.extent(2, 256), d.extent(2, 256))]
    last_first = [amount for pair in reversed(pads[2:]) for amount in pair]
    names = "abcd"[: len(pads)]
    return describe(
        "pad",
        [x],
        Operand(x.dtype, tuple(extent + sum(pair) for extent, pair in zip(x.shape, pads))),
        (1, 2, 0, 0)[: len(pads)],
        f"{names}->ab",
        {"pad_width": tuple(pads), "mode": mode},
        exact=True,
        torch=lambda torch, x: torch.nn.functional.pad(x, last_first, mode),
        onnx=[Node("Pad", ["x0", np.array(pads).T.flatten()], {"mode": mode})],
    )


def _gather(d: Draw) -> Drawn:
    table = Operand(d.dtype(), (d.extent(8192, 131072, (30522, 32000, 50257, 128256)), d.width()))
    indices = Operand("int32", (d.count(128, 131072),), bound=table.shape[0])
    result = Operand(table.dtype, (*indices.shape, table.shape[1]))

    def expected(box: Box, table: Array, indices: Array) -> Array:
        return decoded(table[indices[box[0]]])

    return describe(
        "gather",
        [table, indices],
        result,
        (8, 0),
        expected,
        {"mode": "zero" if d.budget.gpu else "raise"},  # raising would wait for the GPU, which no peer does
        traffic=2 * result.nbytes + indices.nbytes,
        exact=True,
        torch=lambda torch, table, indices: torch.index_select(table, 0, indices),
        onnx=[Node("Gather", ["x0", "x1"])],
    )


def _pool(d: Draw) -> Drawn:
    x = _maps(d, d.dtype(), channels_last=0.4)
    operator, kernel, padding = d.pick({("max_pool2d", 3, 1): 1, ("max_pool2d", 2, 0): 1, ("avg_pool2d", 2, 0): 1})
    side = (x.shape[2] + 2 * padding - kernel) // 2 + 1
    attributes = {"kernel_shape": [kernel] * 2, "strides": [2, 2], "pads": [padding] * 4}
    return describe(
        operator,
        [x],
        Operand(x.dtype, (*x.shape[:2], side, side)),
        (1, 2, 0, 0),
        "abcd->ab",
        {"kernel_size": kernel, "stride": 2, "padding": padding},
        torch=lambda torch, x: getattr(torch.nn.functional, operator)(x, kernel, 2, padding),
        onnx=[Node("MaxPool" if operator == "max_pool2d" else "AveragePool", ["x0"], attributes)],
    )


def _upsample(d: Draw) -> Drawn:
    x = _maps(d, d.dtype(), channels_last=0.3)
    mode = d.pick({"nearest": 1, "bilinear": 1})
    size = (2 * x.shape[2], 2 * x.shape[3])
    result = Operand(x.dtype, (*x.shape[:2], *size))
    return describe(
        "interpolate",
        [x],
        result,
        (1, 2, 0, 0),
        "abcd->ab",
        {"size": size, "mode": mode},
        torch=lambda torch, x: torch.nn.functional.interpolate(x, size, mode=mode),
        onnx=[Node("Resize", ["x0", "", "", np.array(result.shape)], {"mode": mode.removeprefix("bi")})],
    )


def reduction(d: Draw) -> Drawn:
    kinds: dict[Callable[[Draw], Drawn], int] = {_along_an_axis: 6, _softmax: 2, _norm: 3, _running_sums: 1}
    return d.pick(kinds)(d)


def memory(d: Draw) -> Drawn:
    kinds: dict[Callable[[Draw], Drawn], int] = {_unary: 3, _binary: 5, _cast: 1, _permuted_copy: 2, _pad: 2}
    return d.pick(kinds | dict.fromkeys((_concatenate, _gather, _pool, _upsample), 1))(d)
