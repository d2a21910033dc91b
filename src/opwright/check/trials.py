"""Multiplies an operator's cases by dtype, layout, size and fusion, and samples that product."""

import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np

from opwright.check.calls import Call, Operand
from opwright.check.layouts import LAYOUTS
from opwright.check.values import Shape
from opwright.compiler.signature import leaves, rebuilt
from opwright.ir.types import DTYPES
from opwright.ops.definition import Case, Data, Operator, literal
from opwright.quant.formats import ALL_FORMATS

#: "last=3" gives the last extent of the first tensor the value 3, wherever in the case that extent appears.
EDGE_SIZES = ("last=0", "first=0", "last=1", "first=1")
LONG_ROW = "last=1031"
#: Less than a vector, whole vectors, a tail, specialised sizes, split rows, and more workgroups than a grid axis has.
TEMPLATE_SIZES = ("last=3", "last=64", LONG_ROW, "last=40009", "last=600011", "first=67", "first=70001")
#: A tensor of more elements than this is large.
LARGE = 1 << 16
#: The sizes from which an operator's large trial is chosen, in order of preference.
_LARGE_SIZES = ("last=40009", "last=70001", "last=8200", "first=70001", "first=8200", LONG_ROW, "first=1031", "given")
#: A large trial has at most this many elements in all, if the operator has such a one.
_CHEAP_ELEMENTS = 1 << 19
_ALL_SIZES = [size for size in dict.fromkeys(EDGE_SIZES + TEMPLATE_SIZES + _LARGE_SIZES) if size != "given"]
#: The most elements in the tensors of a resized case, and again in its results.
MOST_ELEMENTS = 1 << 21
_VIEWS = (*LAYOUTS[1:], "mixed")

AnyOperator = Operator[..., Any]


class Trial(NamedTuple):
    """One signature of an operator, which is run on several kinds of value."""

    operator: str
    #: A position in the operator's cases, or in its rejects if `size` is "reject".
    case: int
    dtype: str
    layout: str = "contiguous"
    size: str = "given"
    fused: bool = False
    #: It runs in the "fast" precision mode, against that mode's bound.
    fast: bool = False

    @property
    def name(self) -> str:
        if self.size == "reject":
            return f"{self.operator}/reject{self.case}"
        size = "" if self.size == "given" else f"/{self.size}"
        return (
            f"{self.operator}/{self.case}/{self.dtype}/{self.layout}{size}{'/fast' * self.fast}{'/fused' * self.fused}"
        )

    @property
    def resized(self) -> bool:
        return self.size not in ("given", "reject")


def seed_of(seed: int, text: str) -> int:
    return seed << 32 | zlib.crc32(text.encode())


def case_of(operator: AnyOperator, trial: Trial) -> Case:
    return (operator.definition.rejects if trial.size == "reject" else operator.definition.cases)[trial.case]


def _tensors(case: Case) -> list[Data]:
    return [item for item in leaves((case.args, case.kwargs)) if isinstance(item, Data)]


def _named_dtypes(case: Case) -> list[str]:
    items = [x.dtype if isinstance(x, Data) else x for x in leaves((case.args, case.kwargs))]
    return [x for x in items if isinstance(x, str) and (x in DTYPES or x in ALL_FORMATS)]


def formats_of(case: Case) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name in _named_dtypes(case) if name in ALL_FORMATS))


def dtypes_of(operator: AnyOperator, case: Case) -> Sequence[str]:
    """A case that leaves no dtype open runs once, under the first that it names."""
    allowed = case.dtypes or operator.definition.dtypes
    if any(data.dtype is None for data in _tensors(case)):
        return allowed
    named = [name for name in _named_dtypes(case) if name in DTYPES or name in allowed]
    return [*(name for name in named if name in allowed), *named, *allowed][:1]


def _independent(data: Data) -> bool:
    return data.values is None or data.within is not None


def _resized(case: Case, size: str) -> list[Shape] | None:
    """The shapes of a case's tensors at a size, or None if it has no such size."""
    tensors = _tensors(case)
    which, _, number = size.partition("=")
    shapes = [data.shape for data in tensors]
    new = int(number)
    leading = next((shape for shape in shapes if shape), ())
    if len(leading) < (2 if which == "first" else 1) or case.accuracy is not None:
        return None
    old = leading[0 if which == "first" else -1]
    if old == new or old < 2 or (which == "first" and old == leading[-1]):
        return None
    for data in tensors:
        if old in data.shape and (data.dtype in ALL_FORMATS or not _independent(data)):
            return None
    shapes = [tuple(new if extent == old else extent for extent in shape) for shape in shapes]
    return shapes if sum(prod(shape) for shape in shapes) <= MOST_ELEMENTS else None


def sizes_of(case: Case, sizes: Sequence[str]) -> list[str]:
    return [size for size in sizes if _resized(case, size) is not None]


def _has_views(case: Case) -> bool:
    return any(0 not in data.shape and data.dtype not in ALL_FORMATS and not data.state for data in _tensors(case))


def call_of(operator: AnyOperator, trial: Trial, seed: int) -> Call:
    case = case_of(operator, trial)
    rng = random.Random(seed_of(seed, trial.name.removesuffix("/fused")))
    shapes = iter((_resized(case, trial.size) if trial.resized else None) or [x.shape for x in _tensors(case)])

    def operand(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return Operand(literal(item), item.dtype.name)
        if not isinstance(item, Data):
            return item
        dtype = item.dtype or trial.dtype
        layout = rng.choice(LAYOUTS) if trial.layout == "mixed" else trial.layout
        if dtype in ALL_FORMATS or item.state or (layout.startswith("broadcast") and not _independent(item)):
            layout = "contiguous"
        return Operand(replace(item, shape=next(shapes)), dtype, layout)

    args, kwargs = rebuilt((case.args, case.kwargs), operand)
    call = Call(operator, args, kwargs, case.accuracy or operator.definition.accuracy, trial.fused, trial.fast)
    if not trial.fast:
        return call
    return replace(call, accuracy=call.accuracy.in_fast_mode([operand.dtype for operand in call.operands]))


def rejects(name: str, operator: AnyOperator) -> list[Trial]:
    cases = enumerate(operator.definition.rejects)
    return [Trial(name, number, dtypes_of(operator, case)[0], size="reject") for number, case in cases]


def _has_fast_mode(operator: AnyOperator, case: Case, dtype: str) -> bool:
    """Whether the mode can matter. That takes a 16-bit operand, a quantised cache, or a large case in float32."""
    dtypes = [data.dtype or dtype for data in _tensors(case) if 0 not in data.shape]
    narrow = any(name in ("float16", "bfloat16") for name in dtypes) or (dtype == "float32" and _is_large(case))
    narrow = narrow and not formats_of(case)
    return operator.definition.accuracy.fast is not None and (narrow or sum(name in ALL_FORMATS for name in dtypes) > 1)


def product(name: str, operator: AnyOperator) -> Iterator[Trial]:
    for number, case in enumerate(operator.definition.cases):
        layouts = ("contiguous", *_VIEWS) if _has_views(case) else ("contiguous",)
        sizes = ["given", *sizes_of(case, _ALL_SIZES)]
        for dtype in dtypes_of(operator, case):
            for layout in layouts:
                yield from (Trial(name, number, dtype, layout, size) for size in sizes)
                yield Trial(name, number, dtype, layout, fused=True)
                if _has_fast_mode(operator, case, dtype):
                    yield Trial(name, number, dtype, layout, fast=True)
    yield from rejects(name, operator)


def given(name: str, operator: AnyOperator) -> list[Trial]:
    """Each case as it is written, in each of its dtypes."""
    cases = enumerate(operator.definition.cases)
    return [Trial(name, number, dtype) for number, case in cases for dtype in dtypes_of(operator, case)]


def sample(name: str, operator: AnyOperator, seed: int) -> list[Trial]:
    """Every case, dtype and reject at least once, in layouts taken in turn; extents of 0 and 1, a tail and a fusion."""
    rng = random.Random(seed_of(seed, name))
    cases = operator.definition.cases
    pairs = given(name, operator)
    rng.shuffle(pairs)
    # An empty case computes nothing, so it covers no dtype.
    empty = {number for number, case in enumerate(cases) if any(0 in data.shape for data in _tensors(case))}
    chosen: list[Trial] = []
    for number in rng.sample(range(len(cases)), len(cases)):
        covered = {trial.dtype for trial in chosen if trial.case not in empty}
        options = [trial for trial in pairs if trial.case == number]
        chosen.append(min(options, key=lambda trial: trial.dtype in covered))
    large = list(map(_is_large, cases))
    for trial in sorted(pairs, key=lambda trial: (trial.case in empty, large[trial.case])):
        if all(other.dtype != trial.dtype or other.case in empty for other in chosen):
            chosen.append(trial)
    layouts = cycle(["contiguous", *rng.sample([*_VIEWS, "contiguous"], len(_VIEWS) + 1)])
    chosen = [trial._replace(layout=next(layouts)) if _has_views(cases[trial.case]) else trial for trial in chosen]
    # A broadcast would leave a large case with few distinct elements.
    chosen = [x._replace(layout="contiguous") if large[x.case] and "broadcast" in x.layout else x for x in chosen]
    extra = [trial._replace(fused=True) for trial in chosen if trial.case not in empty][:1]
    for size in ("last=0", "first=0", rng.choice(EDGE_SIZES[2:]), LONG_ROW):
        extra += islice((trial._replace(size=size) for trial in pairs if sizes_of(cases[trial.case], [size])), 1)
    fast = {x.case: x._replace(fast=True) for x in pairs if _has_fast_mode(operator, cases[x.case], x.dtype)}
    extra += [x._replace(layout="contiguous" if large[x.case] else next(layouts)) for x in fast.values()]
    return list(dict.fromkeys(chosen + extra + rejects(name, operator)))


def _is_large(case: Case) -> bool:
    return sum(prod(data.shape) for data in _tensors(case)) > LARGE


def large_trials(name: str, operator: AnyOperator) -> list[Trial]:
    """The trials with a large tensor, best first. A sample runs the first one whose size the operator accepts.

    Each is contiguous and in its case's first dtype, since a broadcast input or a 16-bit result would hide errors.
    """
    ranks = {}
    for number, case in enumerate(operator.definition.cases):
        for preference, size in enumerate(_LARGE_SIZES):
            shapes = [data.shape for data in _tensors(case)] if size == "given" else _resized(case, size)
            counts = [prod(shape) for shape in shapes or ()]
            if counts and min(counts) > 0 and max(counts) > LARGE:
                trial = Trial(name, number, dtypes_of(operator, case)[0], size=size)
                narrow = trial.dtype in ("float16", "bfloat16")
                ranks[trial] = (narrow, max(sum(counts), _CHEAP_ELEMENTS), size[:4] != "last", number, preference)
    return sorted(ranks, key=ranks.__getitem__)


def survey(name: str, operator: AnyOperator) -> Iterator[Trial]:
    """The trials among which to look for variants of templates, the cheapest first."""
    cases = operator.definition.cases
    for size in ("given", *EDGE_SIZES[2:], *TEMPLATE_SIZES):
        for number, case in enumerate(cases):
            if size == "given" or sizes_of(case, [size]):
                for layout in ("contiguous", "transposed") if _has_views(case) else ("contiguous",):
                    yield Trial(name, number, dtypes_of(operator, case)[0], layout, size)
