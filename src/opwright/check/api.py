"""Checking from Python. It all happens in the calling process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opwright.backends import find_device
from opwright.backends.device import Device
from opwright.check.on_device import OnDevice
from opwright.check.on_host import Adapter, OnHost
from opwright.check.report import Report
from opwright.check.runner import Examiner, run_trials
from opwright.check.selection import Selection, find_operators
from opwright.check.subject import About, Difference, Subject
from opwright.check.trials import AnyOperator
from opwright.errors import ArgumentTypeError, require
from opwright.ops.definition import OPERATORS, Operator
from opwright.runtime.compiled import Compiled


def run(
    *operators: AnyOperator | str,
    device: Device | str | None = None,
    case: str | None = None,
    seed: int = 0,
    full: bool = False,
) -> Report:
    """Check these operators, or all of them, on a device. The report is true if it passed."""
    return examine_all(OnDevice(find_device(device)), _named(operators), Selection(seed, full, case))


def compare(
    operator: AnyOperator | str,
    function: Callable[..., Any],
    *,
    differences: Mapping[str, Callable[..., Any]] | None = None,
    device: Device | str | None = None,
    case: str | None = None,
    seed: int = 0,
    full: bool = False,
) -> Report:
    """Check any function against an operator's cases, reference and bound.

    It takes the operator's arguments with NumPy arrays for tensors, and raises `NotImplementedError` for what it does
    not support. If it was made by `ow.compile`, it takes tensors on `device` instead. `differences` maps a sentence to
    a function of the same arguments, which says in which elements the two are defined differently on purpose.
    """
    if not callable(function):
        raise ArgumentTypeError(f"compare: function must be callable, not {type(function).__name__}")
    operators = _named([operator])
    known = [Difference(*pair) for pair in (differences or {}).items()]
    if isinstance(function, Compiled):
        require(not known, "compare: differences are for a function of NumPy arrays")
        return examine_all(OnDevice(find_device(device), function), operators, Selection(seed, full, case))
    require(device is None, f"compare: device {device!r} needs a function that was made by ow.compile")
    about = About(getattr(function, "__name__", type(function).__name__), "a function of NumPy arrays", "Python")
    adapters = {each.__name__: Adapter(function, known) for each in operators.values()}
    return examine_all(OnHost(about, adapters), operators, Selection(seed, full, case, foreign=True))


def examine_all(subject: Subject, operators: Mapping[str, AnyOperator], selection: Selection) -> Report:
    outcomes = run_trials(Examiner(subject, operators, selection.seed), operators, selection)
    return Report(*subject.about(), selection.seed, selection.extent, outcomes=outcomes)


def _named(operators: Sequence[AnyOperator | str]) -> dict[str, AnyOperator]:
    found = {} if operators else find_operators(())
    for item in operators:
        if isinstance(item, str):
            found |= find_operators([item])
        elif isinstance(item, Operator):
            found[next((name for name, known in OPERATORS.items() if known is item), item.__name__)] = item
        else:
            raise ArgumentTypeError(f"check: an operator must be a name or be made by ow.op, not {item!r}")
    return found
