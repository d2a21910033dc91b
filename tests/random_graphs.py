"""Grows a graph of operators and views from a seed, judging each operator by its reference as it is added."""

import random
from dataclasses import dataclass, field
from math import prod

import numpy as np

import opwright as ow
from opwright.check import values
from opwright.check.calls import Call, Operand, Result
from opwright.check.judge import Expectation
from opwright.compiler.signature import leaves, rebuilt
from opwright.errors import ArgumentError, ArgumentTypeError
from opwright.ops.definition import Data

FLOATS = ("float32", "float32", "float32", "float16", "bfloat16")
WHOLE = ("int32", "int32", "int64", "int8", "uint8", "int16", "uint32", "bool")
EXTENTS = (2, 3, 4, 4, 5, 8, 8, 16, 17, 32, 33)
#: What two orders of summing may differ by, as a share of the largest number on the way.
SPREAD = {"float16": 2**-7, "bfloat16": 2**-4, "q8_0": 2**-4, "q4_0": 2**-4}
LEAST_SPREAD = 2**-15


@dataclass(frozen=True)
class Use:
    """A value of the graph, through views: each is the name of a method, or "broadcast", and its argument."""

    number: int
    views: tuple = ()
    #: The state itself, rather than its value.
    whole: bool = False

    def then(self, *view):
        return Use(self.number, (*self.views, view))

    def of(self, x, library=ow):
        x = x.value if isinstance(x, ow.State) and not self.whole else x
        for name, argument in self.views:
            x = library.broadcast_to(x, argument) if name == "broadcast" else getattr(x, name)(argument)
        return x

    def __repr__(self):
        return f"v{self.number}" + "".join(f".{name}({argument})" for name, argument in self.views)


@dataclass
class Graph:
    seed: int
    device: object
    #: The most elements in a tensor.
    most: int = 1 << 12
    #: Tensors and states, from running each operator on its own.
    values: list = field(default_factory=list)
    #: For each value: how far fusion may move it, as a share and a magnitude. A share of 0 means the same bits.
    spreads: list = field(default_factory=list)
    inputs: dict = field(default_factory=dict)
    blocks: dict = field(default_factory=dict)
    steps: list = field(default_factory=list)
    usable: list = field(default_factory=list)
    #: The step that is being made does not magnify a small change, so it may read values that fusion can move.
    smooth: bool = False

    def __post_init__(self):
        self.random, self.rng = random.Random(self.seed), np.random.default_rng(self.seed)
        self.extents = [*self.random.choices(EXTENTS, k=3), *[64, 130, 512, 1031] * (self.most > 1 << 16)]
        self.floats = (*FLOATS, *["float64"] * self.device.capabilities.float64)

    def chance(self, share):
        return self.random.random() < share

    def one_of(self, *options):
        return self.random.choice(options)

    def extent(self):
        return 0 if self.chance(0.02) else 1 if self.chance(0.15) else self.random.choice(self.extents)

    def shape(self, use):
        return use.of(np.broadcast_to(0, self.values[use.number].shape), np).shape

    def dtype(self, use):
        return self.values[use.number].dtype.name

    def axis(self, use):
        rank = len(self.shape(use))
        return self.random.randrange(-rank, rank)

    def given(self, elements, dtype, state=False):
        tensor = ow.tensor(np.asarray(elements), dtype, self.device)
        self.inputs[len(self.values)] = tensor
        return self._keep(ow.State(tensor) if state else tensor, (0, 0))

    def quantised(self, shape, dtype):
        blocks = self.blocks[len(self.values)] = values.fill(Data(shape), dtype, "ordinary", self.rng)
        tensor = self.inputs[len(self.values)] = ow.from_blocks(blocks, dtype, shape, self.device)
        return self._keep(tensor, (0, 0))

    def new(self, shape, dtypes=None, state=False):
        dtype = self.random.choice(dtypes or self.one_of(self.floats, self.floats, WHOLE))
        whole = self.rng.integers(0 if dtype[0] in "ub" else -9, 2 if dtype == "bool" else 10, shape)
        use = self.given(self.rng.normal(size=shape) if values.is_float(dtype) else whole, dtype, state)
        self.usable.append(use.number)
        return use

    def pick(self, dtypes=None, rank=0):
        """Mostly a recent value, and mostly through a view."""
        use = self._recent(dtypes)
        if use is None or self.chance(0.05):
            shape = [self.extent() for _ in range(max(rank, self.one_of(0, 1, 2, 2, 2, 3, 3, 4)))]
            while prod(shape) > self.most:
                shape[self.random.randrange(len(shape))] = 2
            use = self.new(shape, dtypes)
        while self.chance(0.45):
            use = self._viewed(use)
        return use.then("__getitem__", (None,) * (rank - len(self.shape(use)))) if len(self.shape(use)) < rank else use

    def shaped(self, shape, dtypes=None):
        """A value of this shape: cut, turned or repeated from one that is there, if one is large enough."""
        shape = tuple(shape)
        if any(shape) and self.chance(0.2):
            return self.shaped([self.one_of(1, extent) for extent in shape], dtypes).then("broadcast", shape)
        order = self.random.sample(range(len(shape)), len(shape)) if self.chance(0.3) else list(range(len(shape)))
        stored, use = tuple(shape[axis] for axis in order), self._recent(dtypes)
        spare = -1 if use is None else prod(self.shape(use)) - prod(shape)
        if spare < 0:
            use = self.new(stored, dtypes)
        elif self.shape(use) != stored:
            start = self.one_of(0, spare, spare // 2)
            use = use.then("reshape", prod(self.shape(use))).then("__getitem__", slice(start, start + prod(shape)))
            use = use.then("reshape", stored)
        return use.then("transpose", tuple(map(int, np.argsort(order)))) if stored != shape or order[1:] else use

    def beside(self, use, dtypes=None):
        """A value that broadcasts with this one."""
        shape = self.shape(use)
        return self.shaped(shape[self.random.randint(0, len(shape)) if self.chance(0.3) else 0 :], dtypes)

    def _recent(self, dtypes):
        uses = [Use(number) for number in self.usable if self.smooth or not self.spreads[number][0]]
        uses = [use for use in uses if dtypes is None or self.dtype(use) in dtypes]
        return uses[-1 - min(int(self.random.expovariate(0.7)), len(uses) - 1)] if uses else None

    def _viewed(self, use):
        shape, kind = self.shape(use), self.random.randrange(5)
        if kind == 0 and shape:
            return use.then("transpose", tuple(self.random.sample(range(len(shape)), len(shape))))
        if kind == 1 and len(shape) < 5 and prod(shape) * 4 <= self.most:
            return use.then("broadcast", tuple(self.one_of(1, 3, 4) if n == 1 else n for n in (1, *shape)))
        if kind == 2:
            factors = [n for n in range(1, 65) if prod(shape) % n == 0]
            last = self.random.choice(factors)
            rows = self.random.choice([n for n in factors if prod(shape) // last % n == 0])
            return use.then(
                "reshape", self.one_of((prod(shape) // last, last), (rows, prod(shape) // last // rows, last))
            )
        cuts = (np.s_[:], np.s_[:], np.s_[:], np.s_[::-1], np.s_[1:], np.s_[:-1], np.s_[::2], np.s_[-1::-3], np.s_[:4])
        return use.then("__getitem__", (*(self.one_of(*cuts, *[n // 2] * (n > 0)) for n in shape), ...))

    def _keep(self, value, spread):
        self.values.append(value)
        self.spreads.append(spread)
        return Use(len(self.values) - 1)

    def _operand(self, use):
        """Its elements come from NumPy's view, so that ours is checked too."""
        value, dtype = self.values[use.number], self.dtype(use)
        if use.number in self.blocks:
            return Operand(Data(value.shape), dtype, stored=self.blocks[use.number])
        elements = np.array(use.of(Use(use.number).of(value).numpy(), np))
        return Operand(Data(elements.shape), dtype, stored=values.encode(elements, dtype))

    def add(self, operator, args, kwargs, sums, accuracy=None):
        """Run an operator and judge it, unless it refuses these arguments. With `sums`, their order is open."""
        described = rebuilt((args, kwargs), lambda x: self._operand(x) if isinstance(x, Use) else x)
        call = Call(operator, *described, accuracy or operator.definition.accuracy)
        self.steps.append((operator, args, kwargs, len(self.values)))
        try:
            results = _called(operator, args, kwargs, self.values)
        except (ArgumentError, ArgumentTypeError):
            self.steps.pop()
            return
        found = [Result(values.encode(x.numpy(), x.dtype.name), x.dtype.name) for x in results]
        for number, verdict in enumerate(Expectation(call).judge(found, may_flush=True)):
            assert not verdict.wrong.any(), f"{call}: {verdict.worst(number)}\n{self}"
        uses = [x for x in leaves((args, kwargs)) if isinstance(x, Use)]
        for result in results:
            elements = result.numpy().astype(float)
            use = self._keep(result, self._spread(uses, call, result, _largest(elements), sums))
            if (np.abs(elements) < 1000).all() and result.size <= self.most and result.ndim < 6:
                self.usable.append(use.number)

    def _spread(self, uses, call, result, size, sums):
        share, magnitude = np.max([(0, size), *(self.spreads[use.number] for use in uses)], 0)
        if not share and not (sums and result.dtype.is_float):
            return 0, 0
        dtypes = (result.dtype.name, *map(self.dtype, uses))
        sizes = (_largest(values.decode(x.elements, x.dtype).astype(float)) for x in call.operands)
        return max(share, *(SPREAD.get(dtype, LEAST_SPREAD) for dtype in dtypes)), max(magnitude, *sizes)

    def replay(self, inputs):
        known = dict(inputs)
        for operator, args, kwargs, first in self.steps:
            known.update(enumerate(_called(operator, args, kwargs, known), first))
        return known

    def check_fused(self):
        """Return some values from one compiled function, which takes some inputs and closes over the others."""
        states = [number for number in self.inputs if isinstance(self.values[number], ow.State)]
        inputs = {number: ow.State(x) if number in states else x for number, x in self.inputs.items()}
        passed = [number for number in inputs if self.chance(0.7)]
        read = {x.number for step in self.steps for x in leaves(step[1:3]) if isinstance(x, Use)}
        made = [number for number in range(len(self.values)) if number not in inputs]
        outputs = [Use(number) for number in made if self.chance(0.1 if number in read else 0.9)]
        outputs = [self._viewed(use) if self.chance(0.2) else use for use in outputs]

        def function(*arguments):
            known = self.replay(inputs | dict(zip(passed, arguments)))
            return [use.of(known[use.number]) for use in outputs]

        results = ow.compile(function, fallback=False)(*(inputs[number] for number in passed))
        for use, found in [*zip(outputs, results), *((Use(number), inputs[number].value) for number in states)]:
            wanted, (share, magnitude) = use.of(self.values[use.number]), self.spreads[use.number]
            message = f"fused, {use} differs among {outputs}, given {passed}\n{self}"
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), message
            if share:
                np.testing.assert_allclose(
                    found.numpy().astype(float), wanted.numpy().astype(float), 0, share * magnitude, err_msg=message
                )
            else:
                np.testing.assert_array_equal(found.numpy(), wanted.numpy(), message)

    def __str__(self):
        lines = {
            number: f"{type(self.values[number]).__name__} {x.dtype}{x.shape}" for number, x in self.inputs.items()
        }
        lines |= {first: f"{operator.__name__}{args} {kwargs or ''}" for operator, args, kwargs, first in self.steps}
        return "\n".join([f"seed {self.seed} on {self.device}", *(f"v{n} = {lines[n]}" for n in sorted(lines))])


def _largest(elements):
    return float(np.abs(elements[np.isfinite(elements)]).max(initial=0))


def _called(operator, args, kwargs, known):
    args, kwargs = rebuilt((args, kwargs), lambda x: x.of(known[x.number]) if isinstance(x, Use) else x)
    return list(leaves(operator(*args, **kwargs)))
