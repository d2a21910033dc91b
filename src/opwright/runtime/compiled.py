"""Functions that are traced, fused and planned once for each signature. An eager operator is the smallest of them."""

import copy
import functools
import inspect
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar, overload

from opwright.backends import find_device
from opwright.compiler import placement
from opwright.compiler import precision as modes
from opwright.compiler.objects import closed, opened_arguments, opened_results
from opwright.compiler.placement import NoRoom
from opwright.compiler.precision import Mode, is_fast
from opwright.compiler.signature import NeedsConversion, converted, flatten, leaves, rebuilt
from opwright.compiler.snapshot import Snapshot, is_record
from opwright.compiler.trace import Distinct, Trace
from opwright.errors import ArgumentTypeError, Error, OutOfMemoryError, debug, require, warn
from opwright.kernels.core.launch import Launch
from opwright.runtime import dynamic as families
from opwright.runtime.dynamic import Axes, Family, NeedsFixedSizes, Opened, Variant
from opwright.runtime.explain import Explanation, explain
from opwright.runtime.plan import Plan
from opwright.runtime.segments import Segments
from opwright.runtime.shared_arena import Arenas
from opwright.sizes import Size, typical
from opwright.tensors.host import NoFloat64
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor
from opwright.tensors.tracing import NoValues, active

_P = ParamSpec("_P")
_Q = ParamSpec("_Q")
_R = TypeVar("_R")
_Key = tuple[Any, ...]
#: Stands for a tensor in what a function returned.
_TENSOR = object()
_PROFILE_REPEATS = 9
#: With run-time sizes a plan holds little but its launches' arguments, so more of them are kept.
_MOST_SIZED_PLANS = 256


class _Traced(NamedTuple):
    plan: Plan | Segments
    #: What the function returned, with `_TENSOR` in place of each tensor.
    returned: Any
    #: These three are copied from its `Trace`.
    fallback: bool
    moved_to_cpu: Mapping[int, str]
    distinct: list[Distinct]

    @property
    def reasons(self) -> list[str]:
        return self.plan.reasons if isinstance(self.plan, Segments) else []


class _Plans(dict[_Key, _Traced]):
    """A function's plans by signature, and what they share."""

    def __init__(self) -> None:
        self.arenas = Arenas()
        self.families: dict[_Key, Family] = {}


class Compiled(Generic[_P, _R]):
    """A function whose calls replay natively.

    A signature is the shapes, strides, dtypes and devices of the tensors among its arguments, and the values of
    all its other arguments. Tensors that it closes over are taken as they were when it was traced.
    """

    #: How many plans it keeps. The oldest goes first.
    _most_plans = 64
    #: Whether a plan holds its temporary memory between calls.
    _keeps_arena = True
    #: A function that moves work to the CPU itself, with `to`, can put its reasons here for `explain` to show.
    fallbacks: tuple[str, ...] = ()
    __name__: str

    def __init__(
        self,
        function: Callable[_P, _R],
        fallback: bool = False,
        precision: Mode | None = None,
        dynamic: Axes | None = None,
    ) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"compile: function must be callable, not {type(function).__name__}")
        self.__name__ = type(function).__name__
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., Any] = function
        self._fallback = fallback
        #: None takes the caller's mode.
        self._precision = precision
        #: The axes that are run-time sizes from the first call on. With None no size ever becomes one.
        self._dynamic = dynamic
        if dynamic is not None:
            self._most_plans = _MOST_SIZED_PLANS
        self._plans = _Plans()
        self._instance_plans: dict[int, _Plans] = {}
        #: Whether tracing needs the elements of a dataclass's tensors, which are then constants and not inputs.
        #: It is in a list so that bound methods share it.
        self._reads_dataclass_tensors = [False]

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        result: _R
        if active.trace is not None:
            result = self._inline(active.trace, *converted(args, kwargs))
            return result
        try:
            key, tensors = _signature(args, kwargs, self._precision)
        except NeedsConversion:
            result = self._with_objects(self, args, kwargs)
            return result
        try:
            traced = self._plans.get(key)
        except TypeError as error:
            raise self._unhashable(error) from None
        if traced is None:
            traced = self._remember(key, args, kwargs)
        for states in traced.distinct:
            states.check(tensors)
        while True:
            try:
                results: list[Any] = traced.plan.run(tensors)
                break
            except NoRoom as error:
                moved_to_cpu = self._falling_back(error, traced.fallback, traced.moved_to_cpu)
                warned = bool(traced.reasons)
            self._plans.pop(key, None)
            del traced  # its arena may be what the next plan needs
            traced = self._remember(key, args, kwargs, moved_to_cpu, warned)
        result = results[0] if traced.returned is _TENSOR else _filled(traced.returned, results)
        return result

    def _with_objects(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make the call with its NumPy values converted and the user's objects opened."""
        arguments = rebuilt(converted(args, kwargs), lambda item: item.pin() if type(item) is Size else item)
        if not self._reads_dataclass_tensors[0]:
            args, kwargs = opened_arguments(arguments, trace_records=True)
            try:
                return call(*args, **kwargs)
            except (NoValues, KeyError):  # it may have read a record's tensor, or used the record as a key
                if not any(map(is_record, leaves(arguments))):
                    raise
        args, kwargs = opened_arguments(arguments, trace_records=False)
        result = call(*args, **kwargs)
        self._reads_dataclass_tensors[0] = True
        return result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Compiled[Concatenate[Any, _Q], _R]", instance: object, owner: type | None = None
    ) -> "Compiled[_Q, _R]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it has plans of its own for each instance, which die with the instance."""
        if instance is None or not hasattr(self._function, "__get__"):
            return self
        if id(instance) not in self._instance_plans:
            try:
                weakref.finalize(instance, self._instance_plans.pop, id(instance), None)
                self._instance_plans.setdefault(id(instance), _Plans())
            except TypeError:
                name = type(instance).__name__
                raise ArgumentTypeError(f'{self.__name__}: add "__weakref__" to the __slots__ of {name}') from None
        bound = object.__new__(Compiled)
        bound.__dict__.update(self.__dict__)
        bound._function = bound.__dict__["__wrapped__"] = self._function.__get__(instance, owner)
        bound._plans = self._instance_plans[id(instance)]
        return bound

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle by name if it decorates its function, and else as that function. Plans are not pickled."""
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        state = {"fallbacks": self.fallbacks, "_precision": self._precision}
        return name if found is self else (Compiled, (self._function, self._fallback, None, self._dynamic), state)

    def explain(self, *args: _P.args, **kwargs: _P.kwargs) -> Explanation:
        """The kernels that this call would run, what each fuses, where it runs and why. Nothing runs."""
        return self._report(args, kwargs, timed=False)

    def profile(self, *args: _P.args, **kwargs: _P.kwargs) -> Explanation:
        """As `explain`, with the time of each kernel. It runs the call several times, writes to states included."""
        return self._report(args, kwargs, timed=True)

    def _report(self, args: Any, kwargs: Any, timed: bool) -> Explanation:
        try:
            key, tensors = _signature(args, kwargs, self._precision)
        except NeedsConversion:
            report: Explanation = self._with_objects(self.profile if timed else self.explain, args, kwargs)
            return report
        try:
            known = self._plans.get(key)
        except TypeError as error:
            raise self._unhashable(error) from None
        traced = self._trace_as_it_runs(key, args, kwargs, known, prepare=timed)
        for states in traced.distinct:
            states.check(tensors)
        seconds = traced.plan.time_steps(tensors, _PROFILE_REPEATS) if timed else []
        return explain(self.__name__, traced.plan, (*self.fallbacks, *(known or traced).reasons), seconds)

    def _trace_as_it_runs(self, key: _Key, args: Any, kwargs: Any, known: _Traced | None, prepare: bool) -> _Traced:
        if self._dynamic is not None and not (known and known.moved_to_cpu):
            family = self._plans.families.get(families.split(key)[0], Family())
            with suppress(NeedsFixedSizes):
                if variant := self._variant(family, key, args, kwargs, prepare):
                    traced: _Traced = variant.traced
                    return traced
        return self._trace(args, kwargs, known.moved_to_cpu if known else None, prepare)

    def _launches(self, *args: _P.args, **kwargs: _P.kwargs) -> list[Launch]:
        """What a call would launch. Nothing is compiled or run."""
        return self._trace(*converted(args, kwargs)).plan.launches

    def _unhashable(self, error: TypeError) -> ArgumentTypeError:
        return ArgumentTypeError(f"{self.__name__}: an argument that is not a tensor must be hashable: {error}")

    def _inline(self, trace: Trace, args: Any, kwargs: Any) -> Any:
        trace.fallback &= self._fallback  # it is inlined, so its ban on fallback covers the whole plan
        if self._precision is None:
            return self._function(*args, **kwargs)
        with modes.precision(self._precision):
            return self._function(*args, **kwargs)

    def _remember(
        self, key: _Key, args: Any, kwargs: Any, moved_to_cpu: Mapping[int, str] | None = None, warned: bool = False
    ) -> _Traced:
        if self._dynamic is None or moved_to_cpu:
            traced = self._trace(args, kwargs, moved_to_cpu, prepare=True)
        else:
            traced = self._from_family(key, args, kwargs)
        traced.plan.forget_launches()
        if traced.reasons and not warned:
            placement.warn_of_fallback(self.__name__, traced.reasons)
        self._warn_of_changes(key)
        _make_room(self._plans, self._most_plans)
        self._plans[key] = traced
        return traced

    def _from_family(self, key: _Key, args: Any, kwargs: Any) -> _Traced:
        """A plan for new sizes: from one that was traced for others if it can be, and else by tracing."""
        family_key, numbers = families.split(key)
        if family_key not in self._plans.families:
            _make_room(self._plans.families, Compiled._most_plans)
        family = self._plans.families.setdefault(family_key, Family())
        if found := family.find(numbers):
            variant, binding, plan = found
            with suppress(NoRoom):
                plan.prepare()
                return _with_sizes(variant.traced, plan, binding)
        fails = False
        try:
            if not found and (traced_anew := self._variant(family, key, args, kwargs, prepare=True)):
                family.note(numbers, traced_anew)
                return _with_sizes(traced_anew.traced, copy.copy(traced_anew.plan), typical)
        except NeedsFixedSizes:
            fails = True
        traced = self._trace(args, kwargs, prepare=True)  # an error of the function's own is raised from here
        family.note(numbers, None)
        family.fixed |= fails and not traced.moved_to_cpu
        return traced

    def _variant(self, family: Family, key: _Key, args: Any, kwargs: Any, prepare: bool) -> Variant | None:
        def trace_opened(opened: Opened) -> _Traced:
            trace = Trace(self._fallback and placement.fallback_allowed())
            try:
                returned = self._record(trace, args, kwargs, opened.stand_ins)
                require(not _spans_devices(trace), "a function that spans devices has fixed sizes")
                traced = self._planned(trace, returned, prepare=False)
                if prepare and not opened.pinned():
                    traced.plan.prepare()
            except Exception:
                debug(f"{self.__name__} is traced with fixed sizes:\n{traceback.format_exc()}")
                raise NeedsFixedSizes from None
            return traced

        return family.variant(key, self._named_sizes(args), trace_opened)

    def _named_sizes(self, args: Sequence[Any]) -> Axes:
        """A front end may work them out from a call's arguments."""
        return self._dynamic or ()

    def _warn_of_changes(self, key: _Key) -> None:
        for now in _snapshots(key):
            for earlier in (each for known in list(self._plans) for each in _snapshots(known)):
                if field := now.changed_since(earlier):
                    advice = "pass what changes as a tensor, or keep it in a dataclass with eq=True"
                    warn(f"{self.__name__}: {field} changed, so it was traced again: {advice}", RuntimeWarning)
                    return

    def _trace(
        self, args: Any, kwargs: Any, moved_to_cpu: Mapping[int, str] | None = None, prepare: bool = False
    ) -> _Traced:
        """Trace and plan, and again for as long as more calls have to move to the CPU."""
        while True:
            trace = Trace(self._fallback and placement.fallback_allowed(), moved_to_cpu)
            returned = self._record(trace, args, kwargs)
            try:
                return self._planned(trace, returned, prepare)
            except NoRoom as error:
                moved_to_cpu = self._falling_back(error, trace.fallback, trace.moved_to_cpu)

    def _planned(self, trace: Trace, returned: Any, prepare: bool) -> _Traced:
        plan = self._plan(trace, [item for item in leaves(returned) if type(item) is Tensor], prepare)
        skeleton = rebuilt(returned, lambda item: _TENSOR if type(item) is Tensor else item)
        return _Traced(plan, skeleton, trace.fallback, trace.moved_to_cpu, trace.distinct)

    def _record(self, trace: Trace, args: Any, kwargs: Any, opened: Sequence[Any] = ()) -> Any:
        """`opened` replaces the tensors' layouts and the ints, in order."""
        replacements = iter(opened)

        def as_input(x: Tensor) -> Tensor:
            return trace.input(next(replacements, x._layout))

        def stand_in(item: Any) -> Any:  # if it called itself, a cycle would keep the trace and all that it closes over
            if type(item) is State:
                return State._showing(as_input(item._tensor))
            if type(item) is Tensor:
                return as_input(item)
            return next(replacements, item) if type(item) is int else item

        outer = active.trace
        try:
            active.trace = trace
            returned = self._inline(trace, *closed((args, kwargs), stand_in))
        finally:
            active.trace = outer
        if trace.moved_to_cpu and not trace.fallback:  # an inlined function forbids a move that was already made
            raise ArgumentTypeError(f"{self.__name__}: {next(iter(trace.moved_to_cpu.values()))}, and fallback is off")
        return rebuilt(opened_results(returned), lambda item: item.value if type(item) is State else item)

    def _plan(self, trace: Trace, outputs: list[Tensor], prepare: bool) -> Plan | Segments:
        for output in outputs:
            trace.check_owned(output)
        if len(trace.calls) > 1 or any(x._region is not None for call in trace.calls for x in call.inputs):
            from opwright.passes import optimize  # passes call operators, which are built on this module

            outputs = optimize(trace, outputs)
        keep = self._plans.arenas if self._keeps_arena else None
        plan: Plan | Segments
        if _spans_devices(trace):
            plan = Segments(self.__name__, trace, outputs, keep)
        else:
            device = trace.nodes[0].device if trace.nodes else outputs[0].device if outputs else find_device("cpu")
            plan = Plan(device, trace.inputs, trace.nodes, outputs, keep)
        if prepare:
            plan.prepare()
        return plan

    def _falling_back(self, error: NoRoom, fallback: bool, moved_to_cpu: Mapping[int, str]) -> dict[int, str]:
        """The calls that move to the CPU after this error, if any may."""
        if not (fallback and placement.fallback_allowed(error.device) and error.calls - moved_to_cpu.keys()):
            raise OutOfMemoryError(f"{self.__name__}: {error}") from None
        return {**dict.fromkeys(error.calls, str(error)), **moved_to_cpu}


def _spans_devices(trace: Trace) -> bool:
    return trace.crosses or bool(trace.moved_to_cpu) or len({node.device for node in trace.nodes}) > 1


def _with_sizes(traced: _Traced, plan: Plan, bound: Callable[[Any], Any]) -> _Traced:
    return traced._replace(plan=plan, returned=rebuilt(traced.returned, bound))


def _make_room(table: dict[_Key, Any], most: int) -> None:
    """Drop the oldest entries, so that one more fits."""
    if len(table) >= most:
        for old in list(table)[: 1 - most or None]:
            table.pop(old, None)


def _signature(args: Any, kwargs: Any, precision: Mode | None) -> tuple[_Key, list[Tensor]]:
    key: list[Any] = [precision or is_fast()]
    tensors: list[Tensor] = []
    for item in args:
        if type(item) is Tensor and item._region is not None:
            key.append(item._layout)
            tensors.append(item)
        else:
            flatten(item, key, tensors)
    if kwargs:
        flatten(kwargs, key, tensors)
        key.append(len(args))
    if not tensors:  # it may use the default device
        key.append(os.environ.get("OPWRIGHT_DEVICE"))
    return tuple(key), tensors


def _filled(returned: Any, results: list[Tensor]) -> Any:
    remaining = iter(results)
    return closed(returned, lambda item: next(remaining) if item is _TENSOR else item)


def _snapshots(key: _Key) -> list[Snapshot]:
    return [part[1] for part in key if type(part) is tuple and part[0] is Snapshot]


@overload
def compile(
    function: Callable[_P, _R], *, fallback: bool = True, precision: Mode | None = None, dynamic: bool | Axes = False
) -> Compiled[_P, _R]: ...
@overload
def compile(
    *, fallback: bool = True, precision: Mode | None = None, dynamic: bool | Axes = False
) -> Callable[[Callable[_P, _R]], Compiled[_P, _R]]: ...
def compile(
    function: Any = ..., *, fallback: bool = True, precision: Mode | None = None, dynamic: bool | Axes = False
) -> Any:
    """Trace, fuse and plan a function of tensors once for each signature, and replay it natively after that.

    What a device cannot run or hold moves to the CPU, with an `ow.FallbackWarning`. `fallback=False` raises instead.
    `precision` is the mode of `ow.precision` that the function always runs in. Without it, it takes its caller's.

    With `dynamic=True`, an extent or an int argument that changes from call to call becomes an `ow.Size`, and one plan
    then serves a range of its values. `dynamic=[("batch", "length", None), ...]` also names, for each tensor among the
    arguments, the axes that are such sizes from the first call on.
    """
    if not isinstance(fallback, bool):
        raise ArgumentTypeError(f"compile: fallback must be True or False, not {fallback!r}")
    mode = None if precision is None else modes.checked(precision)
    compiled = functools.partial(Compiled, fallback=fallback, precision=mode, dynamic=families.checked_axes(dynamic))
    return compiled if function is ... else compiled(function)


class Eager(Compiled[_P, _R]):
    """An operator. It may meet many shapes, so its plans hold no device memory; its errors carry its name."""

    _most_plans = 256
    _keeps_arena = False

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self

    def __reduce__(self) -> str:
        return self.__name__

    def _inline(self, trace: Trace, args: Any, kwargs: Any) -> Any:
        if self._precision == "accurate" and is_fast():
            with modes.precision("accurate"):
                return self._inline(trace, args, kwargs)
        if trace.operator:
            return self._function(*args, **kwargs)
        try:
            return placement.call(trace, self.__name__, self._function, args, kwargs)
        except Error as error:
            kind = ArgumentTypeError if isinstance(error, NoFloat64) else type(error)
            raise kind(f"{self.__name__}: {error}").with_traceback(error.__traceback__) from None
        except TypeError as error:
            if not _accepts(self._function, args, kwargs):
                raise ArgumentTypeError(str(error)) from None
            raise


def _accepts(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
