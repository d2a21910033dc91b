"""Split-K between workgroups, for a GEMM with too few tiles to fill the device.

Each split sums a range of K and leaves its float32 result in scratch memory. A second launch adds those up in a fixed
order, and applies the epilogue.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

from opwright import ir
from opwright.ir import Value
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner
from opwright.kernels.core.map import plan_copy
from opwright.kernels.core.sources import At, Epilogue, Indexed, Source, Stored


def partial_results(epilogue: Epilogue, splits: int) -> tuple[Epilogue, Stored]:
    """The epilogue that a split GEMM has in place of its own, whose first axis is the split, and what that stores."""
    target, partial = sources.scratch(ir.f32, (splits, *epilogue.target.shape))
    return Epilogue.into(target), partial


def plan_combine(planner: Planner, partial: Stored, epilogue: Epilogue) -> None:
    splits = partial.shape[0]

    def total(at: At, partial: Source) -> Value:
        return reduce(Value.__add__, [partial[(split, *at)] for split in range(splits)])

    plan_epilogue(planner, Indexed(ir.f32, partial.shape[1:], Formula(total), (partial,)), epilogue)


def plan_epilogue(planner: Planner, results: Source, epilogue: Epilogue) -> None:
    """Apply an epilogue to results in a launch of its own."""
    plan_copy(planner, epilogue.target, _Finished(epilogue.source.dtype, results.shape, results, epilogue))


@dataclass(eq=False)
class _Finished(Source):
    results: Source
    epilogue: Epilogue

    def _children(self) -> tuple[Source, ...]:
        return self.results, self.epilogue.source

    def _element(self, at: At) -> Value:
        return self.epilogue.finish(at, self.results[at])

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        return {"results": bind(self.results, arguments), "epilogue": self.epilogue.bind(arguments)}
