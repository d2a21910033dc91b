"""Runs llama.cpp's `llama-bench` and `llama-batched-bench` as peers."""

import json
import re
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

from opwright.backends.device import Device
from opwright.bench.timing import on_gpu
from opwright.errors import DeviceError

NAME = "llama.cpp"


class Samples(NamedTuple):
    prefill: list[float]
    decode: list[float]
    build: str


def placement(program: Path, device: Device) -> list[str]:
    """The options that put all its work on this device's hardware, through the same back end if it has that."""
    if not on_gpu(device):
        return ["-ngl", "0", "-dev", "none"]
    listed = re.findall(r"^\s+(\w+): (.+) \(\d+ MiB", _devices(program), re.MULTILINE)
    names = [name for name, description in listed if description.strip() == device.description.strip()]
    if not names:  # llama-bench would silently run on the CPU, which is no fair comparison
        raise DeviceError(f"{program} is not built for {device.description}: it lists {listed or 'no GPU'}")
    same = device.name.replace(":", "")
    best = max(names, key=lambda name: (name.lower() == same, name.lower().startswith(device.backend)))
    return ["-ngl", "999", "-dev", best]


def measure(
    program: Path, model: Path, place: list[str], *, prefill: int, decode: int, depth: int, threads: int, repeats: int
) -> Samples:
    """The seconds of each repeat of both tests, from one process that loads the model and warms up first."""
    options = {"-m": model, "-p": prefill, "-n": decode, "-d": depth, "-t": threads, "-r": repeats}
    options |= {"-ctk": "f16", "-ctv": "f16", "-fa": 1, "-o": "json"}
    tests = json.loads(_output(program, *(str(word) for pair in options.items() for word in pair), *place))
    by_size = {(test["n_prompt"], test["n_gen"]): test for test in tests}
    first, second = by_size[prefill, 0], by_size[0, decode]
    seconds = ([sample / 1e9 for sample in test["samples_ns"]] for test in (first, second))
    return Samples(next(seconds), next(seconds), f"{first['build_commit']} ({first['backends']}), {' '.join(place)}")


def measure_streams(
    program: Path, model: Path, place: list[str], counts: list[int], size: int, threads: int, warm_up: int
) -> dict[int, float]:
    """The seconds that each count of streams takes to decode, by the `llama-batched-bench` beside the program."""
    batches = ",".join(str(count) for count in counts for _ in range(warm_up + 1))
    options = {"-m": model, "-npp": size, "-ntg": size, "-npl": batches, "-c": 2 * size * max(counts), "-t": threads}
    options |= {"-ctk": "f16", "-ctv": "f16", "-fa": "on", "--output-format": "jsonl"}
    batched = program.resolve().with_stem("llama-batched-bench")
    lines = _output(batched, *(str(word) for pair in options.items() for word in pair), *place).splitlines()
    return {test["pl"]: test["t_tg"] for test in (json.loads(line) for line in lines if line.startswith("{"))}


@cache
def _devices(program: Path) -> str:
    return _output(program, "--list-devices")


def _output(program: Path, *words: str) -> str:
    done = subprocess.run(
        [program.absolute(), *words], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise DeviceError(f"{program} ended with status {done.returncode}: {done.stderr[-400:]}")
    return done.stdout
