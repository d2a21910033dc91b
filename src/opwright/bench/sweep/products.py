"""Random matmuls and linear layers."""

from math import prod
from typing import Any

from opwright.bench.pool import Operand
from opwright.bench.sweep.drawing import BF16, F16, F32, Draw, Drawn, describe, with_float32_way
from opwright.bench.verify import TOLERANCES
from opwright.bench.workloads import Node

#: The rows and columns of a box that is checked.
_BOX = (24, 72)
#: The inputs and outputs of layers of BERT, ViT, Whisper, GPT-2, Llama, Qwen and Gemma.
_LAYERS = (
    *((384, 1536), (768, 768), (768, 2304), (768, 3072), (3072, 768), (768, 50257), (1024, 4096), (4096, 1024)),
    *((1280, 5120), (2048, 2048), (2048, 8192), (8192, 2048), (2304, 9216), (3072, 8192), (3584, 18944)),
    *((4096, 4096), (4096, 6144), (4096, 11008), (4096, 14336), (14336, 4096), (4096, 32000), (2048, 128256)),
)


def matmul(d: Draw) -> Drawn:
    dtype = d.dtype()
    kind = d.pick({"plain": 5, "batched": 3, "skinny": 2, "deep": 1, "shallow": 1})
    batch: tuple[int, ...] = ()
    m, n, k = (d.extent(128, 12288) for _ in range(3))
    if kind == "batched":
        batch = (d.count(2, 512),)
        m, n, k = (d.extent(32, 2048) for _ in range(3))
    elif kind == "skinny":
        m, n, k = d.count(1, 64), d.extent(1024, 32768), d.extent(1024, 16384)
        m, n = (n, m) if d.chance(0.4) else (m, n)
    elif kind == "deep":
        m, n, k = d.extent(64, 1024), d.extent(64, 1024), d.extent(8192, 262144)
    elif kind == "shallow":
        k = d.extent(16, 128)
    a = d.matrix(dtype, (*batch, m, k), transposed=0.2, sliced=0.15)
    b = d.matrix(dtype, (*batch, k, n), transposed=0.4, sliced=0.15)
    drawn = describe(
        "matmul",
        (a, b),
        Operand(dtype, (*batch, m, n)),
        (*(1 for _ in batch), *_BOX),
        "bmk,bkn->bmn" if batch else "mk,kn->mn",
        flops=2 * prod(batch) * m * n * k,
        torch=lambda torch, a, b: a @ b,
        onnx=[Node("MatMul", ["x0", "x1"])],
    )
    return with_float32_way(d, drawn)


def linear(d: Draw) -> Drawn:
    mixed = d.chance(0.2)
    dtype = F32 if mixed else d.dtype()
    weights = d.pick({F16: 1, BF16: 1}) if mixed else dtype
    rows = d.count(*d.pick({(1, 1): 1, (2, 64): 3, (65, 16384): 6}))
    if d.chance(0.7):  # a real layer meets any number of rows
        inputs, outputs = map(d.shrunk, d.among(_LAYERS))
    else:
        inputs, outputs = d.extent(256, 16384), d.extent(256, 32768)
    operands = [d.matrix(dtype, (rows, inputs), sliced=0.1), Operand(weights, (outputs, inputs))]
    operands += [Operand(dtype, (outputs,))] if d.chance(0.5) else []
    rounds = mixed and d.fast
    drawn = describe(
        "linear",
        operands,
        Operand(dtype, (rows, outputs)),
        _BOX,
        "mk,nk,n->mn",
        flops=2 * rows * inputs * outputs,
        tolerance=TOLERANCES[weights] if rounds else 0.0,
        torch=_widened if mixed else lambda torch, *inputs: torch.nn.functional.linear(*inputs),
        torch_ways={"16-bit": _rounded} if rounds else {},
        onnx=[Node("Gemm", [f"x{number}" for number in range(len(operands))], {"transB": 1})],
        constants=tuple(range(1, len(operands))),
    )
    return with_float32_way(d, drawn)


def _widened(torch: Any, x: Any, w: Any, bias: Any = None) -> Any:
    """PyTorch has no matmul of mixed dtypes, so either the weights or the activations are converted."""
    return torch.nn.functional.linear(x, w.float(), bias)


def _rounded(torch: Any, x: Any, w: Any, bias: Any = None) -> Any:
    product = torch.nn.functional.linear(x.to(w.dtype), w)
    return product.float() if bias is None else product + bias
