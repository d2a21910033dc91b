"""Checks and times a device's fast paths, one on top of the other, beginning with none."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from statistics import geometric_mean
from typing import NamedTuple

from opwright.backends import fast_paths, find_device
from opwright.backends.calibration import PORTABLE, Calibration
from opwright.backends.device import Device
from opwright.bench.timing import warm_up
from opwright.errors import KernelError
from opwright.ir import Capabilities
from opwright.kernels.tuning import WEAK_RATES
from opwright.runtime.estimate import rates_of
from opwright.tune import probes
from opwright.tune.probes import Probe
from opwright.tune.runs import Rig, Run, compile_together, slowdown

#: Times of short kernels differ by less than this from one try to the next.
_NOISE = 1.15
#: No gain on other work makes up for this.
_HOPELESS = 1.5
#: From this many multiply-adds a second on, a device needs the largest probes to be busy.
_FAST_RATE = 1e12


class Scale(NamedTuple):
    """The sizes of the probes, for a device of some speed."""

    #: The rows of a prefill, and the side of a square weight matrix.
    tokens: int
    width: int
    #: The shape of the weights for decode. A GPU's must not fit a cache.
    decode_shape: tuple[int, int]

    def dense(self, dtype: str) -> Probe:
        return probes.dense_matmul(dtype, self.tokens, self.width, self.width)

    def prefill(self) -> Probe:
        return probes.quantized_matmul(self.tokens, self.width, self.width)

    def decode(self, tokens: int = 1) -> Probe:
        return probes.quantized_matmul(tokens, *self.decode_shape)

    def attention(self) -> Probe:
        return probes.attention(max(4, self.width // 128), self.tokens, self.tokens)

    def conversions(self) -> Probe:
        return probes.conversions(8 * self.tokens)

    def probes_of(self, path: str) -> list[Probe]:
        """Those whose kernels a fast path changes."""
        match path:
            case "f16 instructions":
                return [self.conversions(), self.prefill()]
            case "subgroups":
                return [probes.softmax(4 * self.tokens), self.decode(), self.attention()]
            case "int8 dot products":
                return [self.decode()]
            case "bf16 tensor cores":
                return [self.dense("bfloat16")]
            case "fragments in registers":
                return [self.attention(), self.decode(16)]
        return [self.prefill(), self.dense("float16"), self.attention()]


SMALL = Scale(128, 512, (512, 4096))
MEDIUM = Scale(512, 2048, (32768, 4096))
LARGE = Scale(1024, 4096, (32768, 4096))


def scale_of(device: Device, rate: float | None = None) -> Scale:
    """`rate` is that of its float32 matmul, by default as it was calibrated."""
    rate = rates_of(device)["matmul"] if rate is None else rate
    return SMALL if device.kind == "software" else MEDIUM if rate < _FAST_RATE else LARGE


def calibrate(device: Device, off: Mapping[str, str], announce: Callable[[str], None]) -> Calibration:
    """The paths in `off` are not tried. `announce` is told of each other one first."""
    paths = fast_paths.offered(device.claimed)
    announce(PORTABLE)
    capabilities = fast_paths.without(device.claimed, paths)
    portable = device.twin(capabilities)
    rig = Rig(portable)
    (matmul,) = first = rig.runs([scale_of(device, 0).dense("float32")], capabilities)
    if fault := _fault(first):
        return Calibration.faulty(paths, fault)
    rate = matmul.probe.work / matmul.seconds()
    scale = scale_of(device, rate)
    # Or the probes themselves would be cut into submissions as for a weak device.
    portable.calibration = Calibration(paths, rates={x: y * rate / WEAK_RATES["matmul"] for x, y in WEAK_RATES.items()})
    trials = _Trials(device, rig, scale, off)
    for number, path in enumerate(paths):
        wanted = fast_paths.without(device.claimed, [*trials.off, *paths[number + 1 :]])
        if path in fast_paths.offered(wanted):
            announce(path)
            trials.try_path(path, device.confirmed(wanted))
    trials.end_probation()
    # A fault that shows only with all the paths together is laid to the last, and the others are tried again.
    last = (PORTABLE, *fast_paths.offered(trials.capabilities))[-1]
    announce(last)
    found = trials.concluded(paths)
    return calibrate(device, {**trials.off, last: found.fault}, announce) if found.fault and last in paths else found


def _fault(runs: Sequence[Run]) -> str:
    for run in runs:
        try:
            if not run.is_right:
                return f"its {run.probe.name} is wrong"
        except KernelError as error:
            return f"its {run.probe.name} does not build: {str(error).splitlines()[0]}"
    return ""


class _Trials:
    def __init__(self, device: Device, rig: Rig, scale: Scale, off: Mapping[str, str]) -> None:
        self.off = dict(off)
        self._device = device
        self._rig = rig
        self._scale = scale
        self.capabilities = fast_paths.without(device.claimed, fast_paths.offered(device.claimed))
        #: For each probe, its run with the last path that passed.
        self._accepted: dict[Probe, Run] = {}
        #: Paths that are slower by themselves, but may pay through one that builds on them.
        self._on_probation: dict[str, str] = {}

    def try_path(self, path: str, wanted: Capabilities) -> None:
        if wanted == self.capabilities:
            return
        runs = self._rig.runs(self._scale.probes_of(path), wanted)
        rivals = self._runs([run.probe for run in runs])
        compile_together([*runs, *rivals])
        ratios = []
        for run, rival in zip(runs, rivals):
            if fault := _fault([run]):
                self.off[path] = fault
                return
            ratios.append(self._slowdown(run, rival))
            if ratios[-1] > _HOPELESS:
                break  # a driver that emulates a path may also take very long to compile it
        if (ratio := geometric_mean(ratios)) > _NOISE or ratios[-1] > _HOPELESS:
            offered = fast_paths.offered(self._device.claimed)
            is_needed = any(each.needs == path and each.name in offered for each in fast_paths.FAST_PATHS)
            verdicts = self._on_probation if is_needed and ratios[-1] <= _HOPELESS else self.off
            verdicts[path] = f"kernels take {max(ratio, ratios[-1]):.1f} times as long with it"
        if path not in self.off:
            self.capabilities = wanted
            self._accepted.update((run.probe, run) for run in runs)

    def _slowdown(self, run: Run, rival: Run) -> float:
        """Against the same probe without the path. A loss is timed twice, and none counts against a wrong rival."""
        self._accepted[run.probe] = rival
        if _fault([rival]):
            return 1.0
        ratio = slowdown([run], [rival])
        return min(ratio, slowdown([run], [rival])) if ratio > _NOISE else ratio

    def _runs(self, chosen: Sequence[Probe]) -> list[Run]:
        """An earlier run stands in for a new one, whose kernels would be the same."""
        return [self._accepted.get(run.probe, run) for run in self._rig.runs(chosen, self.capabilities)]

    def end_probation(self) -> None:
        """Each such path is timed again, with all that build on it."""
        for path, reason in self._on_probation.items():
            lesser = fast_paths.without(self.capabilities, [path])
            gone = [each for each in fast_paths.offered(self.capabilities) if each not in fast_paths.offered(lesser)]
            chosen = list(dict.fromkeys(probe for each in gone for probe in self._scale.probes_of(each)))
            if gone and (len(gone) == 1 or slowdown(self._runs(chosen), self._rig.runs(chosen, lesser)) > 1):
                self.off[path] = reason
                self.capabilities = lesser
                self._accepted.clear()

    def concluded(self, paths: list[str]) -> Calibration:
        """With the device's rates, and its speed beside the CPU's."""
        scale = self._scale
        chosen = [scale.dense("float32"), scale.prefill(), scale.decode(), scale.attention(), scale.conversions()]
        compile_together(runs := self._runs(chosen))
        if fault := _fault(runs):
            return Calibration.faulty(paths, fault)
        speeds = [run.probe.work / run.seconds() for run in runs]
        rates = {"bytes": speeds[-1]}
        for run, speed in zip(runs[:-1], speeds):
            template = max(run.launches, key=lambda launch: prod(launch.terms)).template
            rates[template] = min(speed, rates.get(template, speed))
        rates.setdefault("attention", rates["matmul"] * WEAK_RATES["attention"] / WEAK_RATES["matmul"])
        if self._device.kind == "software":  # it is never the default
            return Calibration(paths, self.off, rates)
        return Calibration(paths, self.off, rates, _speedup(runs[:3]))


def _speedup(runs: Sequence[Run]) -> float:
    """Over the CPU, in a float32 matmul, a prefill and a decode. A GPU that loses may only have been idling."""
    cpu = find_device("cpu")
    rivals = Rig(cpu).runs([MEDIUM.dense("float32"), MEDIUM.prefill(), MEDIUM.decode()], cpu.capabilities)
    compile_together(rivals)
    to_beat = _speed(rivals)
    if _speed(runs) < to_beat:
        warm_up(runs[0].sample)
    return _speed(runs) / to_beat


def _speed(runs: Sequence[Run]) -> float:
    return geometric_mean(run.probe.work / run.seconds() for run in runs)
