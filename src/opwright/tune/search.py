"""Searches for a device's own values of the tables in `kernels/tuning`.

A table of times is measured again, entry by entry, and a setting is tried at each of its candidates. Every kernel is
checked before it is timed. A result is kept only if common shapes then run faster than they did.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import median_high
from typing import Any, NamedTuple

from opwright.backends.device import Device
from opwright.errors import KernelError
from opwright.ir import Capabilities
from opwright.kernels import tuning
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.matmul import qmatvec_gpu
from opwright.tune import probes
from opwright.tune.calibrate import Scale, scale_of
from opwright.tune.probes import Probe
from opwright.tune.runs import Rig, Run, slowdown

#: A smaller gain may be noise.
_LEAST_GAIN = 1.03
#: Tilings that lose on Hopper, and may suit fewer registers, less shared memory or smaller subgroups.
FURTHER_TILINGS = {
    "GEMM_SIMT_TIMES": ((128, 128, 8, 8, 8), (128, 64, 8, 8, 4), (64, 64, 16, 4, 4), (64, 64, 8, 8, 8)),
    "GEMM_MMA_TIMES": ((128, 128, 32, 2, 4, 2), (128, 128, 32, 4, 4, 2), (64, 128, 32, 2, 4, 2), (64, 64, 32, 2, 2, 2)),
}
_GEMV_TILES = ((1024, 2, 1), (512, 2, 2), (512, 4, 1), (256, 1, 4), (256, 2, 2), (256, 2, 8), (256, 4, 4), (128, 2, 16))
SUBJECTS = ("matmul", "quantized", "decode", "attention")

Shape = tuple[int, ...]
#: Values in place of the tables of these names. A table is given as its items.
Tuned = Mapping[str, Any]


class Finding(NamedTuple):
    subject: str
    #: The candidates that ran, and a sentence on each that was wrong.
    tried: int
    wrong: list[str]
    #: How many times as fast the best is as what the device had before. It is 1 if that stays.
    gain: float


class Search:
    def __init__(self, device: Device, scale: Scale | None = None) -> None:
        self.tuned = dict(device.capabilities.tuned)
        self._usual = replace(device.capabilities, tuned={})
        self._rig = Rig(device)
        self._scale = scale or scale_of(device)
        self._tried = 0
        self._wrong: list[str] = []

    def findings(self, subjects: Sequence[str]) -> Iterator[Finding]:
        """Each search starts from what those before it found."""
        for subject in subjects:
            for name, candidates, chosen in getattr(self, f"_{subject}")():
                self._tried = 0
                self._wrong = []
                gain = self._keep_best(candidates(), chosen)
                yield Finding(name, self._tried, self._wrong, gain)

    def _matmul(self) -> Iterator["_Question"]:
        scale = self._scale
        has = self._usual
        yield self._tables("float32 GEMM", ["GEMM_SIMT_TIMES"], partial(self._dense, "float32"))
        if has.mma_sync:
            table = "GEMM_WGMMA_TIMES" if has.wgmma else "GEMM_MMA_ASYNC_TIMES"
            yield self._tables("float16 GEMM", [table], partial(self._dense, "float16"))
        elif has.mma_shape:
            question = self._tables("tensor core GEMM", ["GEMM_MMA_TIMES"], self._quantized_rows)
            yield question._replace(probes=[*question.probes, scale.dense("float16")])

    def _quantized(self) -> Iterator["_Question"]:
        has = self._usual
        if has.mma_registers:
            large = "GEMM_WGMMA_DEQUANT_TIMES" if has.wgmma else "GEMM_MMA_TIMES"
            yield self._tables("quantised GEMM", [large, "QGEMM_MMA_SYNC_TIMES"], self._quantized_rows)

    def _decode(self) -> Iterator["_Question"]:
        scale = self._scale
        for tokens in (count for count in tuning.QMATVEC_GPU_TILES if count <= qmatvec_gpu.max_m(self._usual)):
            chosen = [scale.decode(tokens), probes.quantized_matmul(tokens, scale.width, scale.width)]
            yield _Question(f"quantised GEMV of {tokens}", partial(self._gemv_tiles, tokens), chosen)
        name = qmatvec_gpu.max_m_name(self._usual)
        yield _setting("GEMV or GEMM", name, (2, 4, 8, 16), [scale.decode(tokens) for tokens in (4, 8, 16)])

    def _attention(self) -> Iterator["_Question"]:
        scale = self._scale
        has = self._usual
        chosen = [probes.attention(32, 1, scale.tokens // 2), *[scale.attention()] * (has.mma_shape is None)]
        yield _setting("SIMT attention", "FLASH_SIMT_GROUP_SIZE", (64, 128, 256, 512), chosen)
        if has.mma_shape and not has.wgmma:
            name = "FLASH_MMA_REGISTER_TILINGS" if has.mma_registers else "FLASH_MMA_BLOCK_KEYS"
            usual = getattr(tuning, name)
            orders = [(first, *(x for x in usual if x != first)) for first in usual[1:7]]
            yield _setting("tensor core attention", name, orders, [scale.attention()])

    def _gemv_tiles(self, tokens: int) -> list[Tuned]:
        table = tuning.for_device(self._with({}), "QMATVEC_GPU_TILES")
        return [{"QMATVEC_GPU_TILES": tuple({**table, tokens: tile}.items())} for tile in _GEMV_TILES]

    def _dense(self, dtype: str, m: int | None) -> Probe:
        return probes.dense_matmul(dtype, m or self._scale.tokens, self._scale.width, self._scale.width)

    def _quantized_rows(self, m: int | None) -> Probe:
        return probes.quantized_matmul(m or self._scale.tokens, 2 * self._scale.width, self._scale.width)

    def _tables(self, subject: str, names: Sequence[str], probe_of: Callable[[int | None], Probe]) -> "_Question":
        """Tables whose entries compete. `probe_of` takes the rows, or None for a whole prefill."""
        chosen = [probe_of(rows) for rows in (32, self._scale.tokens // 2, None)]
        return _Question(subject, lambda: [self._measured_tables(names, probe_of)], chosen)

    def _measured_tables(self, names: Sequence[str], probe_of: Callable[[int | None], Probe]) -> Tuned:
        """They keep the unit of the usual ones, in which the costs of split-K and of stores are also given."""
        tables = {name: dict(getattr(tuning, name)) for name in names}
        measured: dict[tuple[str, Shape], float] = {}
        (yardstick,) = self._rig.runs([probe_of(None)], self._with({}))
        for name in names:
            for shape in (*tables[name], *FURTHER_TILINGS.get(name, ())):
                probe = probe_of(shape[0] if name == "QGEMM_MMA_SYNC_TIMES" else None)
                faults = len(self._wrong)
                if time := self._tile_time(names, name, shape, probe, yardstick):
                    measured[name, shape] = time
                elif len(self._wrong) > faults and len(tables[name]) > 1:
                    tables[name].pop(shape, None)
        ratios = [_cost(tables[name][x]) / time for (name, x), time in measured.items() if x in tables[name]]
        for (name, shape), time in measured.items() if ratios else ():
            tables[name][shape] = _entry(name, shape, time * median_high(ratios))
        return {name: tuple(table.items()) for name, table in tables.items()}

    def _tile_time(self, names: Sequence[str], name: str, shape: Shape, probe: Probe, yardstick: Run) -> float | None:
        """The time of a tile on one compute unit, for each of K. None if it does not fit, or is wrong.

        Its unit is the yardstick's time just then, since a GPU's clocks fall while kernels compile.
        """
        forced = {each: {x: _entry(each, x, 1e12) for x in getattr(tuning, each)} for each in names}
        forced[name][shape] = _entry(name, shape, 1e-6)
        (run,) = self._rig.runs([probe], self._with({each: tuple(table.items()) for each, table in forced.items()}))
        if not any(_mentions(launch.spec, shape) for launch in run.launches) or not self._passes([run], shape):
            return None
        (m, k), (n, _) = (operand.shape for operand in run.operands)
        tiles = ceil_div(m, shape[0]) * ceil_div(n, shape[1])
        return slowdown([run], [yardstick]) / ceil_div(tiles, self._usual.compute_units) / k

    def _with(self, values: Tuned) -> Capabilities:
        return replace(self._usual, tuned={**self.tuned, **values})

    def _passes(self, runs: Sequence[Run], candidate: object) -> bool:
        with suppress(KernelError):  # a driver may refuse a kernel that needs too many registers
            wrong = [f"{run.probe.name} is wrong with {candidate}" for run in runs if not run.is_right]
            self._tried += 1
            self._wrong += wrong
            return not wrong
        return False

    def _keep_best(self, candidates: Sequence[Tuned], chosen: Sequence[Probe]) -> float:
        before = best = self._rig.runs(chosen, self._with({}))
        winner: Tuned = {}
        for candidate in candidates:
            runs = self._rig.runs(chosen, self._with(candidate))
            differs = [x.key for run in runs for x in run.launches] != [x.key for run in best for x in run.launches]
            if differs and self._passes(runs, candidate) and all(slowdown(best, runs) > _LEAST_GAIN for _ in range(2)):
                best = runs
                winner = candidate
        if not winner or (gain := slowdown(before, best)) <= _LEAST_GAIN:
            return 1.0
        self.tuned |= winner
        return gain


class _Question(NamedTuple):
    subject: str
    candidates: Callable[[], Sequence[Tuned]]
    #: The work by which they are judged.
    probes: Sequence[Probe]


def _setting(subject: str, name: str, values: Sequence[object], chosen: Sequence[Probe]) -> _Question:
    return _Question(subject, lambda: [{name: value} for value in values], chosen)


def _cost(entry: float | tuple[float, float]) -> float:
    return entry[1] if isinstance(entry, tuple) else entry


def _entry(name: str, shape: Shape, time: float) -> float | tuple[float, float]:
    """The SIMT table also has the time of a tile that runs alone, which keeps its usual ratio to the other."""
    if name != "GEMM_SIMT_TIMES":
        return time
    alone, among_others = tuning.GEMM_SIMT_TIMES.get(shape, (1.25, 1))  # type: ignore[arg-type]
    return time * alone / among_others, time


def _mentions(spec: object, shape: Shape) -> bool:
    """Whether a kernel's specification holds a tiling that starts with these numbers."""
    if not isinstance(spec, tuple):
        return False
    start = spec[: len(shape)]
    return (all(type(x) is int for x in start) and start == shape) or any(_mentions(item, shape) for item in spec)
