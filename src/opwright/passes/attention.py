"""Recognises attention that arrives in pieces: a matmul, elementwise steps on its logits, softmax and another matmul.

The steps become the score function of one FlashAttention kernel. So scales, soft caps, biases and masks of any kind
keep their own meaning: a row that is masked with the lowest finite number is still uniform, and not zeros.
"""

from collections.abc import Callable
from math import inf, nan
from typing import Any, NamedTuple

from opwright import ir
from opwright.compiler import primitives
from opwright.compiler.graph import Graph, record
from opwright.compiler.precision import precision
from opwright.compiler.trace import Call
from opwright.ir import DType, Value, math
from opwright.kernels.attention.problem import PLAIN_SCALES, scaled
from opwright.kernels.core.sources import At, Source
from opwright.kernels.core.views import Shape, same_sizes
from opwright.ops import reductions
from opwright.ops.logic import where
from opwright.passes.patterns import NARROW, Matcher, is_plain_cast, is_reshape, operands_of, same, unbroadcast
from opwright.passes.softmax import unguarded
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.layout import MAX_RANK, reshaped
from opwright.tensors.tensor import Tensor, broadcast_to

#: With wider heads, two GEMMs are faster.
_MOST_DIM = 256
_MOST_STEPS = 8
#: What a step makes of the logit `z` and its other operands.
_STEPS: dict[str, Callable[..., Value]] = {
    "add": lambda z, other: z + other,
    "subtract": lambda z, other: z - other,
    "multiply": lambda z, other: z * other,
    "divide": math.divide,
    "tanh": math.tanh,
    "cast": lambda z: z,
    "keep": lambda z, condition, fill: ir.where(condition, z, fill),
    "fill": lambda z, condition, fill: ir.where(condition, fill, z),
}


class _Step(NamedTuple):
    name: str
    #: What its result is rounded to.
    dtype: DType
    #: Floats, and tensors in the shape of its result.
    operands: tuple[Any, ...]


class _Logits(NamedTuple):
    product: Call
    #: From the product to the softmax.
    steps: list[_Step]


def run(graph: Graph) -> None:
    if any(call.name == "matmul" for call in graph.calls):
        graph.rewrite(_Attention(graph).rule, ("matmul", "cast"))


class _Attention(Matcher):
    def rule(self, call: Call) -> Tensor | None:
        """A cast to 16 bits that follows is taken in, since attention has no epilogue."""
        if call.name == "cast":
            x = operands_of(call)[0]
            mix = self.graph.origin(x)
            matches = mix is not None and mix.name == "matmul" and self._narrowing(mix) is call
            return self._fused(mix, call.results) if mix and matches else None
        return None if self._narrowing(call) else self._fused(call, call.results)

    def _narrowing(self, mix: Call) -> Call | None:
        reader, *others = self.graph.readers(mix.results) or [None]
        if others or reader is None or reader.name != "cast" or mix.results.dtype is not ir.f32:
            return None
        return reader if is_plain_cast(reader) and is_reshape(operands_of(reader)[0], mix.results) else None

    def _link(self, x: Any) -> Call | None:
        """The call that made `x`, if `x` is a reshape of its result that keeps the last two axes."""
        call = self.graph.origin(x)
        if call is None or type(call.results) is not Tensor or x.dtype not in NARROW or x.ndim < 2:
            return None
        return call if is_reshape(x, call.results) and same_sizes(x.shape[-2:], call.results.shape[-2:]) else None

    def _softmax(self, weights: Tensor) -> tuple[Call, bool] | None:
        """The softmax that made the weights, and whether its NaNs were replaced by zeros."""
        drops_nan = False
        readers = 1
        for _ in range(_MOST_STEPS):
            call = self._link(weights)
            if call is None or len(self.graph.readers(weights)) != readers:
                return None
            if call.name == "softmax":
                return call, drops_nan
            readers = 1
            if call.name in ("cast", "copy") and is_plain_cast(call):
                weights = operands_of(call)[0]
            elif call.name == "where":
                condition, filler, weights = self.own_operands(call)
                tested = self.made_by(condition, "isnan")
                if not (tested and same(tested[0], weights) and self.is_sole(condition) and self.number(filler) == 0):
                    return None
                drops_nan = True
                readers = 2
            else:
                return None
        return None

    def _logits(self, x: Any, budget: int = _MOST_STEPS) -> _Logits | None:
        call = self._link(x)
        if call is None or not self.is_sole(x) or not budget:
            return None
        if call.name == "matmul":
            return _Logits(call, [])
        for logits, name, others in self._readings(call):
            if (found := self._logits(logits, budget - 1)) is None or any(self._is_of(each, logits) for each in others):
                continue
            numbers = [self.number(each) if _may_be_number(each) else None for each in others]
            operands = tuple(each if number is None else number for each, number in zip(others, numbers))
            if all(type(each) in (Tensor, float) for each in operands):
                return found._replace(steps=[*found.steps, _Step(name, plain_dtype(x.dtype), operands)])
        return None

    def _readings(self, call: Call) -> list[tuple[Any, str, list[Any]]]:
        """The ways to read a call as a step: the logits that it is given, its name and its other operands."""
        if call.name in ("cast", "copy"):
            return [(operands_of(call)[0], "cast", [])] if is_plain_cast(call) else []
        if call.name not in (*_STEPS, "where"):
            return []
        first, *rest = self.own_operands(call)
        if call.name == "where":
            return [(rest[0], "keep", [first, rest[1]]), (rest[1], "fill", [first, rest[0]])]
        swapped = [(rest[0], call.name, [first])] if call.name in ("add", "multiply") else []
        return [(first, call.name, rest), *swapped]

    @staticmethod
    def _is_of(x: Any, logits: Tensor) -> bool:
        return type(x) is Tensor and x._base is logits._base

    def _fused(self, mix: Call, like: Tensor) -> Tensor | None:
        weights, v = operands_of(mix)
        found = self._softmax(weights) if mix.results.dtype in NARROW and mix.results.size else None
        if found is None or v.ndim < 2 or weights.shape[:-2] != mix.results.shape[:-2]:
            return None
        softmax, drops_nan = found
        if (logits := self._softmax_logits(softmax)) is None:
            return None
        q, k = operands_of(logits.product)
        if min(q.ndim, k.ndim) < 2 or 0 in k.shape or max(q.shape[-1], v.shape[-1]) > _MOST_DIM:
            return None
        if any(x.dtype not in NARROW for x in (q, k, v)):
            return None
        q, k = (_batched(x, logits.product.results) for x in (q, k))
        k = k.transpose(*range(k.ndim - 2), -1, -2)
        batch = self._batch(q, logits.steps)
        (q, q_scale), (k, k_scale) = (self._peeled(x.reshape(*batch, *x.shape[-2:]), scales=True) for x in (q, k))
        v, _ = self._peeled(_batched(v, mix.results).reshape(*batch, *v.shape[-2:]), scales=False)
        k, v, group_scale = self._grouped(k, v)
        scale, steps = _with_leading_scale(q_scale * k_scale * group_scale, logits.steps)
        shape = (*q.shape[:-1], k.shape[-2])
        steps = [step._replace(operands=_reshaped(step.operands, shape)) for step in steps]
        if softmax.function is unguarded and not drops_nan:
            steps += _nan_for_masked_rows(steps, shape)
        # A float32 matmul never rounds its operands to 16 bits, even if that is what they were widened from.
        fast = mix.fast and logits.product.fast and like.dtype is not ir.f32
        with precision("fast" if fast else "accurate"):
            result: Tensor = record("attention", _attention, q, k, v, scale, steps, drops_nan, like.dtype)
        return result.reshape(like.shape)

    def _softmax_logits(self, softmax: Call) -> _Logits | None:
        """The logits of a softmax along the keys, with its own scale and mask as steps."""
        arguments = softmax.arguments
        x, mask = arguments["x"], arguments.get("mask")
        if arguments["axis"] not in (-1, x.ndim - 1) or arguments.get("max_bias") or arguments.get("sinks") is not None:
            return None
        if mask is not None and any(m != 1 and m != n for m, n in zip(mask.shape[::-1], x.shape[::-1])):
            return None
        steps = [_Step("multiply", ir.f32, (float(arguments.get("scale", 1)),))] * (arguments.get("scale", 1) != 1)
        if mask is not None:
            steps.append(_Step("add", ir.f32, (broadcast_to(mask, x.shape),)))
        found = self._logits(x)
        return found and found._replace(steps=found.steps + steps)

    def _batch(self, q: Tensor, steps: list[_Step]) -> Shape:
        """[batch..., heads] as it was before any reshape to the three axes of `bmm`."""
        shapes = [q.shape, *(x.shape for step in steps for x in step.operands if type(x) is Tensor)]
        if (call := self._link(q)) is not None:
            shapes.append(call.results.shape)
        return max(shapes, key=len)[:-2] or (1,)

    def _peeled(self, x: Tensor, scales: bool) -> tuple[Tensor, float]:
        """`x` before its copies, widening casts and, with `scales`, products with numbers; and their factor."""
        factor = 1.0
        best = (x, factor)
        for _ in range(_MOST_STEPS):
            x = self.uncast(x, exact=True)
            if x._layout.strides[-1] == 1 or best[0]._layout.strides[-1] != 1:
                best = (x, factor)
            call = self.graph.origin(x)
            found = self.scaled(x) if scales and call and call.name != "cast" else None
            if found is None or found[0].dtype not in NARROW or not 2.0**-10 <= abs(found[1]) <= 2.0**10:
                break
            x = found[0]
            factor *= found[1]
        return best

    def _grouped(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, float]:
        """K and V before their heads were repeated for grouped-query attention, and any factor of K."""
        (keys, scale), (values, _) = self._unrepeated(k, scales=True), self._unrepeated(v, scales=False)
        return (keys, values, scale) if keys.shape[-3] == values.shape[-3] else (k, v, 1.0)

    def _unrepeated(self, x: Tensor, scales: bool) -> tuple[Tensor, float]:
        if x._layout.strides[-3] == 0:
            return x[..., :1, :, :], 1.0
        call = self.graph.origin(x)
        if call is None or call.name not in ("repeat", "copy", "cast") or x.ndim == MAX_RANK:
            return x, 1.0
        source = operands_of(call)[0]
        if call.name == "repeat":
            by_head = same(x, call.results) and call.arguments["axis"] in (-3, x.ndim - 3)
            return self._peeled(source, scales) if by_head else (x, 1.0)
        *batch, heads, tokens, dim = x.shape
        for group, stride in zip(source.shape, source._layout.strides):
            if stride == 0 and type(group) is int and group > 1 and heads % group == 0:
                shape, strides = reshaped(x._layout, (*batch, heads // group, group, tokens, dim))
                found, factor = self._peeled(x.reshape(shape), scales) if strides else (x, 1.0)
                if strides and found._layout.strides[-3] == 0:
                    return found[..., 0, :, :], factor
        return x, 1.0


def _may_be_number(x: Any) -> bool:
    return type(x) is not Tensor or x.dtype is not ir.boolean


def _batched(x: Tensor, product: Tensor) -> Tensor:
    return broadcast_to(x, (*product.shape[:-2], *x.shape[-2:]))


def _reshaped(operands: tuple[Any, ...], shape: Shape) -> tuple[Any, ...]:
    return tuple(x.reshape(shape) if type(x) is Tensor else x for x in operands)


def _with_leading_scale(scale: float, steps: list[_Step]) -> tuple[float, list[_Step]]:
    """Takes the first products with numbers into the scale, and leaves out the casts that round nothing."""
    rest: list[_Step] = []
    for before, step in zip([None, *steps], steps):
        if step.name == "cast" and (not rest or step.dtype is ir.f32 or (before and before.dtype is step.dtype)):
            continue
        number = step.operands[0] if step.name in ("multiply", "divide") else None
        if not rest and type(number) is float and 2.0**-20 <= abs(number) <= 2.0**20:
            scale = scale * number if step.name == "multiply" else scale / number
        else:
            rest.append(step)
    return scale, rest


_Program = tuple[tuple[str, DType, int], ...]


def _program(steps: list[_Step]) -> tuple[_Program, list[Any]]:
    """What is compiled in, which has each step's count of operands, and all the operands."""
    program = tuple((step.name, step.dtype, len(step.operands)) for step in steps)
    return program, [x for step in steps for x in step.operands]


def _stepped(z: Value, program: _Program, *values: Value) -> Value:
    remaining = iter(values)
    for name, dtype, count in program:
        operands = [next(remaining) for _ in range(count)]
        is_condition = [name in ("keep", "fill") and at == 0 for at in range(count)]
        operands = [x if condition else ir.cast(x, ir.f32) for x, condition in zip(operands, is_condition)]
        z = ir.cast(ir.cast(_STEPS[name](z, *operands), dtype), ir.f32)
    return z


def _score(at: At, qk: Value, scale: Value, program: _Program, *operands: Any) -> Value:
    return _stepped(qk * scale, program, *(x[at] if isinstance(x, Source) else x for x in operands))


def _nan_for_masked_rows(steps: list[_Step], shape: Shape) -> list[_Step]:
    """A step that puts NaN in the rows whose keys are all masked with -inf, where the kernel would give zeros."""
    program, operands = _program(steps)
    operands = [unbroadcast(x) if type(x) is Tensor else x for x in operands]
    if Tensor not in map(type, operands):
        return []
    masks = record("attention", primitives.elementwise, _stepped, 0.0, program, *operands, dtype=ir.f32)
    hidden = reductions.max(masks, -1, keepdims=True) == -inf
    return [_Step("add", ir.f32, (broadcast_to(where(hidden, nan, 0.0), shape),))]


def _without_nan(at: At, out: Source, v: Source, group: int) -> Value:
    """A row of NaN weights was to be zeros. Those give zero, or NaN still where `v` is not finite."""
    *batch, token, head, column = at
    result = ir.Variable(out[(*batch, head, token, column)])
    with ir.when(ir.any_lane(result.value != result.value)):
        total = ir.Variable(0.0, result.value.lanes)
        for key in ir.loop(v.shape[-2]):
            total.value += ir.cast(v[(*batch, head // group, key, column)], ir.f32) * 0.0
        result.value = ir.where(result.value == result.value, result.value, ir.cast(total.value, out.dtype))
    return result.value


def _attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, steps: list[_Step], drops_nan: bool, dtype: DType
) -> Tensor:
    program, operands = _program(steps)
    plain = not steps and PLAIN_SCALES[0] <= scale <= PLAIN_SCALES[1]
    score: Any = (scaled, scale) if plain else (_score, scale, program, *operands)
    out = primitives.attend(q, k, v, None, None, False, None, *score, dtype=dtype)
    if not drops_nan:
        return out
    by_token = (*range(out.ndim - 3), -2, -3, -1)
    shape = out.transpose(by_token).shape
    return primitives.indexed(_without_nan, shape, out, v, q.shape[-3] // k.shape[-3], dtype=dtype).transpose(by_token)
