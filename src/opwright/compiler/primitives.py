"""What operators are made of. Each of these records one node, and so works only inside `ow.op` or `ow.compile`.

A formula is a Python function that runs when a kernel is built, on values of the kernel language. It is written for
one element, and may be given vectors. Its operands arrive as follows:

- a tensor, as a `Source` that is indexed by position (for `elementwise`, as the element itself);
- an int or a float, as a run-time value, so that another number compiles nothing;
- None, a bool, a string, a dtype, a function or a tuple, as itself. These and its closure are compiled in.
"""

from collections.abc import Callable, Sequence
from typing import Any

from opwright import ir
from opwright.backends import find_device
from opwright.backends.device import Device
from opwright.compiler import placement
from opwright.compiler.closures import constant, formula_of
from opwright.compiler.precision import is_fast
from opwright.compiler.trace import NO_OPTIONS, Kind, Node, Options
from opwright.errors import ArgumentError, ArgumentTypeError, require
from opwright.ir import DType
from opwright.kernels.core import sources
from opwright.kernels.core.sources import Number
from opwright.kernels.core.views import Shape, compose, same_sizes
from opwright.kernels.quantize import blocks
from opwright.quant.formats import Format
from opwright.sizes import Size, computed
from opwright.tensors.dtypes import DTypeLike, any_dtype, plain_dtype
from opwright.tensors.layout import broadcast_shapes, extents
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor, broadcast_to
from opwright.tensors.tracing import active

Function = Callable[..., Any]


def _record(
    kind: Kind,
    dtype: DType | Format,
    shape: Shape,
    function: Function | None,
    operands: Sequence[Any],
    once: Sequence[int] = (),
    options: Options = NO_OPTIONS,
    device: Device | str | None = None,
) -> Tensor:
    trace = active.trace
    if trace is None:
        raise ArgumentError(f"{kind} works only inside a function with @ow.op or @ow.compile")
    if not trace.operator:
        arguments = (kind, dtype, shape, function, operands, once, options, device)
        result: Tensor = placement.call(trace, kind, _record, arguments, {})
        return result
    if any(x.__class__ is int and not ir.i64.min <= x <= ir.i64.max for x in operands):
        raise ArgumentError("an integer operand is out of range for int64")
    checked = tuple([x if type(x) in (Tensor, Number, Size) else constant(x) for x in operands])
    device = find_device(device or next((x.device for x in checked if type(x) is Tensor), None))
    if trace.intended_devices is not None:
        trace.intended_devices.append(device)
        device = find_device("cpu")
        checked = placement.shown_on(trace, checked, device)
    formula = None if function is None else formula_of(function)
    return trace.add(Node(kind, dtype, shape, device, checked, formula, tuple(once), options))


def number(value: float, dtype: DTypeLike) -> Number:
    """A Python number as an operand of this dtype. A 16-bit float is passed, and computed, as float32."""
    dtype = plain_dtype(dtype)
    if dtype.is_float:
        double = dtype is ir.f64
        if isinstance(value, int) and not -(1 << 1023) < value < 1 << 1023:
            raise ArgumentError(f"an integer of {value.bit_length()} bits is out of range for {dtype}")
        return Number(ir.f64 if double else ir.f32, (), computed(float if double else ir.types.to_float32, value))
    require(dtype.min <= value <= dtype.max, f"{value} is out of range for {dtype}")
    return Number(dtype, (), computed(int, value))


def elementwise(formula: Function, *operands: Any, dtype: DTypeLike, device: Device | str | None = None) -> Tensor:
    """`formula(*elements)` at each position of the broadcast tensors, rounded to `dtype`.

    A Python float arrives as float32 and an int as int32 or int64; `number` gives another type.
    """
    shape = broadcast_shapes(*(x.shape for x in operands if type(x) is Tensor))

    def prepared(x: Any) -> Any:
        if type(x) is Tensor:
            return x if same_sizes(x._layout.shape, shape) else broadcast_to(x, shape)
        if x.__class__ is int:
            return number(x, ir.i32 if ir.i32.min <= x <= ir.i32.max else ir.i64)
        return number(x, ir.f32) if x.__class__ is float else x

    operands = tuple(map(prepared, operands))
    return _record("elementwise", plain_dtype(dtype), shape, formula, operands, range(len(operands)), device=device)


def convert(x: Tensor, dtype: DTypeLike) -> Tensor:
    """A row-major copy, converted as the kernel language's `cast` does. It fuses into anything that reads it."""
    return elementwise(sources.copy, x, dtype=dtype)


def copy(x: Tensor) -> Tensor:
    """A row-major copy, of any dtype."""
    if not isinstance(x.dtype, Format):
        return convert(x, x.dtype)
    if not x._layout.mutable:
        return x
    return each(blocks.copy_word, (x.nbytes // 4,), x, shape=x.shape, dtype=x.dtype, vectors=True)


def _same(value: ir.Value) -> ir.Value:
    return value


def rearranged(x: Tensor, fuses: bool = False) -> Tensor:
    """A row-major copy that is stored if it is read many times. Unless it `fuses` what computes `x`, so is `x`."""
    return _record("elementwise", x.dtype, x.shape, _same, (x,), (0,), Options(reads_memory=not fuses))


def before_rearranging(x: Tensor) -> Tensor:
    """If `x` views what `rearranged` gave, the same view of what that was given, where strides can express it."""
    node = x._base
    if not isinstance(node, Node) or node.formula is None or node.formula.function is not _same or x.size == 0:
        return x
    source: Tensor = node.operands[0]
    offset = x._offset // plain_dtype(x.dtype).itemsize
    found = compose(x.shape, x._layout.strides, offset, source.shape, source._layout.strides)
    return (
        x
        if found is None or source._layout.mutable or x.device is not source.device
        else source._view((x.shape, *found))
    )


def indexed(
    formula: Function,
    shape: Sequence[int],
    *operands: Any,
    dtype: DTypeLike,
    once: Sequence[int] = (),
    device: Device | str | None = None,
    reads_memory: bool = False,
) -> Tensor:
    """`formula(at, *operands)` at each position `at` of `shape`. It must read nothing outside its operands.

    `once` lists the positions of operands whose elements are each read about once. What computes those is fused in.
    With `reads_memory` nothing is, not even a cast.
    """
    options = Options(reads_memory=True) if reads_memory else NO_OPTIONS
    return _record("indexed", plain_dtype(dtype), extents("shape", shape), formula, operands, once, options, device)


def rows(formula: Function, x: Tensor, *operands: Any, dtype: DTypeLike, reductions: int, keep: bool) -> Tensor:
    """`formula(row, x, *operands)` for each `Row` along the last axis of `x`, which must not be empty.

    With `keep` the formula returns a function from a position to its value, and the result has the shape of `x`.
    Otherwise it returns one value for the row. `reductions` is how often it calls the row's `sum`, `max` or `reduce`;
    with 0, they may stand in loops and branches, and a long row is then never split between workgroups.
    """
    shape = x.shape if keep else x.shape[:-1]
    require(x.ndim > 0 and (x.shape[-1] > 0 or 0 in shape), f"shape {x.shape} has no last axis to reduce")
    return _record("rows", plain_dtype(dtype), shape, formula, (x, *operands), (0,), Options(reductions=reductions))


def each(
    formula: Function,
    domain: Sequence[int],
    *operands: Any,
    shape: Sequence[int],
    dtype: DTypeLike,
    vectors: bool = False,
    once: Sequence[int] = (),
    work: int = 0,
    targets: int = 0,
) -> Tensor:
    """Run `formula(at, out, *operands)` at each position of `domain`, in any order. Together they must fill `out`.

    With `vectors` the last index may be a vector, and a position may come twice. `work` says about how many
    elements a position computes, so that a few heavy positions are still shared between threads. The first `targets`
    operands are views of states, which the formula may write too.
    """
    operands = (*operands[:targets], *_unaliased(operands[targets:], operands[:targets]))
    options = Options(domain=extents("domain", domain), vectors=vectors, work=work, targets=targets)
    return _record("each", any_dtype(dtype), extents("shape", shape), formula, operands, once, options)


def write(
    formula: Function,
    domain: Sequence[int],
    state: State,
    *operands: Any,
    vectors: bool = False,
    once: Sequence[int] = (),
) -> Tensor:
    """As `each`, but `out` is a state and keeps the elements that are not assigned. Returns its new value."""
    if not isinstance(state, State):
        raise ArgumentTypeError(f"state must be an ow.State, not {type(state).__name__}")
    write_views(formula, domain, [state.value], *operands, vectors=vectors, once=once)
    return state.value


def write_views(
    formula: Function,
    domain: Sequence[int],
    targets: Sequence[Tensor],
    *operands: Any,
    vectors: bool = False,
    once: Sequence[int] = (),
) -> None:
    """As `write`, with `formula(at, *targets, *operands)`. The targets are views of states, and must not overlap."""
    unaliased = _unaliased(operands, targets)
    options = Options(domain=extents("domain", domain), vectors=vectors, targets=len(targets))
    _record("write", ir.u8, (0,), formula, (*targets, *unaliased), [at + len(targets) for at in once], options)


def _unaliased(operands: Sequence[Any], targets: Sequence[Tensor]) -> list[Any]:
    """An operand that may alias a target is copied first, so that no thread reads what another has written."""
    return [
        convert(x, x.dtype) if type(x) is Tensor and any(may_alias(x, target) for target in targets) else x
        for x in operands
    ]


def may_alias(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors may view one state's memory. A state that is an argument may be any state."""
    return a._layout.mutable and b._layout.mutable and (a._base is b._base or Node in (type(a._base), type(b._base)))


def require_distinct(**states: State) -> None:
    """Make the call raise, before any kernel runs, if two of these are one state."""
    if active.trace is not None and len(states) > 1:
        active.trace.require_distinct({name: state.value for name, state in states.items()})


def check_indices(indices: Tensor, low: int, high: int, message: str) -> None:
    """Make the call raise `IndexError` unless every index lies in `low..high`.

    In the message `{}` is the index, and `{extent}` is one more than `high`, which may be a run-time size.
    """

    def test(
        at: sources.At, fault: sources.Stored, indices: sources.Source, low: sources.Source, high: sources.Source
    ) -> None:
        index = ir.cast(indices[at], ir.i64)
        wrong = (index < low[()]) | (index > high[()])
        with ir.when(ir.any_lane(wrong)):
            culprit = ir.reduce_lanes(ir.where(wrong, index, -ir.i64.max - 1), ir.maximum)
            fault[0] = 1
            fault[1] = culprit

    bounds = (number(low, ir.i64), number(high, ir.i64))
    if active.trace is not None and active.trace.operator:  # it is raised after the operator has returned
        message = f"{active.trace.operator}: {message}"
    indices = indices.reshape([extent for extent in indices.shape if extent != 1])  # so that vectors can run along it
    options = Options(domain=indices.shape, vectors=True, message=message)
    _record("check", ir.u8, (0,), test, (indices, *bounds), options=options)


def template(
    plan: Function, shape: Sequence[int], *operands: Any, dtype: DTypeLike, once: Sequence[int] = (), targets: int = 0
) -> Tensor:
    """A custom schedule: `plan(planner, out, *operands)` sees the real sizes, and adds launches that fill `out`.

    The first `targets` operands are views of states, which the launches may write too.
    """
    operands = (*operands[:targets], *_unaliased(operands[targets:], operands[:targets]))
    options = Options(targets=targets)
    return _record("template", plain_dtype(dtype), extents("shape", shape), plan, operands, once, options)


def matmul_template(plan: Function, shape: Sequence[int], *operands: Any, dtype: DTypeLike) -> Tensor:
    """A GEMM with its own schedule: `plan(planner, epilogue, *operands)`, whose operands are all in memory."""
    options = Options(reads_memory=True)
    return _record("matmul", plain_dtype(dtype), extents("shape", shape), plan, operands, options=options)


def matmul(
    x: Tensor, w: Tensor, dtype: DTypeLike, expert_ids: Tensor | None = None, factors: Tensor | None = None
) -> Tensor:
    """[batch..., M..., K] times [batch..., N, K] gives [batch..., M..., N].

    With a vector of `expert_ids`, `x` is [tokens, K] and each token has equally many of them in turn. The result is
    [ids, 1, N], whose item b uses `w[expert_ids[b]]`. An id that is out of range is clamped. With `factors` of
    [rows, ids / rows] it is [rows, 1, N]: the sum of each row's items, each times its factor.
    """
    operands = (x, w, *(each.reshape(each.size) for each in (expert_ids, factors) if each is not None))
    # A quantised matmul reads x once, to quantise it, so x's producer fuses in for free. A dense one reads x for each
    # tile of N, so that producer is better fused into the kernel before it, as an epilogue.
    once = (0,) if isinstance(w.dtype, Format) else ()
    rows = x.shape[:-1] if expert_ids is None else (expert_ids.size if factors is None else factors.shape[0], 1)
    shape = (*rows, w.shape[-2])
    return _record("matmul", plain_dtype(dtype), shape, None, operands, once, Options(fast=is_fast()))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    length: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    window: int | None,
    score: Function,
    *operands: Any,
    dtype: DTypeLike,
    table: Tensor | None = None,
    block_size: int | None = None,
) -> Tensor:
    """Attention over [batch..., heads, tokens, dim], with logits from `score(at, qk, *operands)`.

    With a block table, `k` and `v` are pools of [KV heads, slots, dim].
    """
    *batch, heads, queries, _ = q.shape
    # Stored token by token, so that joining the heads, which nearly always comes next, is a view.
    shape = (*batch, queries, heads, v.shape[-1])
    operands = (q, k, v, length, sinks, window, table, block_size, *operands)
    out = _record("attention", plain_dtype(dtype), shape, score, operands, (0,), Options(causal=causal, fast=is_fast()))
    return out.transpose(*range(len(batch)), -2, -3, -1)
