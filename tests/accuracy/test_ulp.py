"""The accuracy sweep: the faults that it must catch on a device, and its command."""

import argparse
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from weak_device import failures, weaken

from opwright import backends, ir
from opwright.backends.builtin_math import INSTRUCTIONS, Builtins, FloatMode, Limit, opencl_limit
from opwright.backends.vulkan.builtin_math import Precision
from opwright.check import ulp
from opwright.check.ulp import inputs, measuring
from opwright.check.ulp.formats import FORMATS
from opwright.check.ulp.functions import FUNCTIONS
from opwright.check.ulp.judge import Judge
from opwright.check.ulp.runner import Runner
from opwright.cli import ulp as command
from opwright.errors import ArgumentError
from opwright.ir import half, math

F32, F16, BF16 = FORMATS.values()
FDIM_NEAREST, FDIM_TOWARD_ZERO = [0x5C65, 0x70E9, 0x1DDE, 0x6800], [0x5C64, 0x70E8, 0x1DDD, 0x67FF]


def run(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(["--device", "cpu", *map(str, arguments)]))


def fdim_vectors(builtins):
    call = FUNCTIONS["fdim"].call(ir.f16)
    with Runner(builtins.device) as runner:
        operands = list(np.array(inputs.FDIM_VECTORS, np.uint16).T)
        return runner.run(call, builtins.compile([call])[0], operands)[0].tolist()


class TowardZero(Builtins):
    """Real kernels for a device whose half arithmetic rounds toward zero."""

    rounding = "zero"

    def offers(self, name, dtype):
        return name in ("add", "subtract", "multiply", "divide", "sqrt", "fma", "fdim", "ldexp") and dtype is ir.f16

    def claim(self, dtype):
        return FloatMode(self.rounding, "kept")

    def limit(self, name, dtype):
        return opencl_limit(name, dtype)

    def difference(self, a, b):
        return math.fma(b, ir.cast(-1, ir.f16), a)

    def formula(self, call):
        exact = {
            "add": lambda a, b: math.fma(b, ir.cast(1, ir.f16), a),
            "subtract": self.difference,
            "fdim": lambda a, b: ir.where(a <= b, 0.0, self.difference(a, b)),
            "fma": math.fma,
            "ldexp": lambda x, n: math.ldexp(x, ir.clamp(n, -60, 60)),
        }
        return lambda *x: half.narrow((INSTRUCTIONS | exact)[call.name](*x), ir.f16, toward_zero=True)


class TruncatesFloat32(TowardZero):
    def formula(self, call):
        if call.name == "fdim":
            return lambda a, b: half.narrow(math.fdim(a, b), ir.f16, toward_zero=True)
        return super().formula(call)


class ClaimsNearest(TowardZero):
    rounding = "nearest"


class Own(Builtins):
    def formula(self, call):
        return getattr(math, call.name)


def test_own_fdim_rounds_to_nearest(device):
    assert fdim_vectors(Own(device)) == FDIM_NEAREST


def test_rounding_toward_zero_passes_once_detected(device, monkeypatch):
    assert fdim_vectors(TowardZero(device)) == FDIM_TOWARD_ZERO
    monkeypatch.setattr(measuring, "builtins_of", TowardZero)
    report = ulp.sweep(dtypes=["float16"], device=device, native=True)
    assert report.probes[0].found == ("zero", "kept")
    assert failures(report) == []
    assert report.passed and report.count("passed") == 8


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "fma", "fdim", "ldexp"])
def test_rounding_toward_zero_fails_against_nearest(name):
    builtins, function = TowardZero(backends.find_device("cpu")), FUNCTIONS[name]
    call = function.call(ir.f16)
    subject = measuring.Subject(call, builtins.compile([call])[0], Judge(function, F16, Limit(), "nearest"))
    with Runner(builtins.device) as runner:
        assert measuring.measure(runner, subject, inputs.plan(function, F16, False, 0).batches).status == "failed"
        if name == "fdim":
            assert measuring.measure(runner, subject, [list(np.array(inputs.FDIM_VECTORS, np.uint16).T)]).failures == 4


def test_truncating_a_float32_difference_is_caught(monkeypatch):
    assert fdim_vectors(TruncatesFloat32(backends.find_device("cpu"))) == [*FDIM_TOWARD_ZERO[:3], 0x6800]
    monkeypatch.setattr(measuring, "builtins_of", TruncatesFloat32)
    assert ulp.sweep(["fdim"], ["float16"], "cpu", native=True).results[0].status == "failed"


def test_a_false_claim_of_rounding_fails(monkeypatch, capsys):
    monkeypatch.setattr(measuring, "builtins_of", ClaimsNearest)
    assert run("fdim", "--dtype", "float16", "--native") == 1
    printed = capsys.readouterr().out
    assert "contradicts its claim" in printed and "1 passed, 0 failed" in printed


def test_a_false_claim_of_subnormals_fails(monkeypatch):
    report = ulp.sweep(["add"], ["float32"], weaken(monkeypatch, fused=True, flushes=True))
    assert report.probes[0].contradicts and not report.passed


def test_own_functions_are_held_to_nearest_whatever_the_device_does(monkeypatch):
    monkeypatch.setattr(measuring, "builtins_of", TowardZero)
    assert ulp.sweep(["fdim"], ["float16"], "cpu").passed
    monkeypatch.setattr(measuring, "own_formula", TowardZero(backends.find_device("cpu")).formula)
    assert not ulp.sweep(["fdim"], ["float16"], "cpu").passed


@pytest.mark.parametrize(
    ("name", "dtype", "fault"),
    [
        ("exp", "float32", lambda x: math.exp2(x * 1.4426950408889634)),
        ("expm1", "float32", lambda x: math.exp(x) - 1.0),
        ("sin", "float32", lambda x: math.sinpi(x * 0.3183098861837907)),
        ("tanh", "float32", lambda x: math.tanh(x) + 0.0),
        ("round", "float32", lambda x: math.copysign(ir.floor(abs(x) + 0.5), x)),
        ("fmax", "float32", ir.maximum),
        ("fma", "float32", lambda a, b, c: a * b + c),
        ("fma", "float16", lambda a, b, c: a * b + c),
        ("sincos", "float32", lambda x: (math.sin(x), abs(math.cos(x)))),
        ("remquo", "float16", lambda x, y: (math.remainder(x, y), abs(math.remquo(x, y)[1]))),
    ],
)
def test_planted_faults_are_caught(monkeypatch, name, dtype, fault):
    monkeypatch.setattr(measuring, "own_formula", lambda call: fault)
    assert ulp.sweep([name], [dtype], "cpu").results[0].status == "failed"


def test_one_wrong_input_is_found_and_named(monkeypatch, capsys):
    monkeypatch.setattr(measuring, "own_formula", lambda call: lambda x: ir.where(x == 3.0, 20.25, math.exp(x)))
    assert run("exp", "--dtype", "float16", "--json") == 1
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert (result["failures"], result["tested"], result["exhaustive"]) == (1, 65536, True)
    assert result["worst"]["bits"] == ["0x4200"]
    assert result["ulp"] == pytest.approx((20.25 - np.exp(3)) * 64)
    assert run("exp", "--dtype", "float16") == 1
    assert "exp(3) in float16, bits 0x4200: got 20.25, expected 20.0855" in capsys.readouterr().out


def test_native_functions(device):
    report = ulp.sweep(["add", "sqrt", "exp", "fdim", "remquo", "isless"], device=device, native=True)
    assert failures(report) == [] and report.passed
    exp = [result for result in report.results if result.function == "exp" and result.dtype == "float32"]
    assert [result.width for result in exp] == ([1, 2, 3, 4, 8, 16] if device.backend == "opencl" else [1])
    assert {result.status for result in exp} == {"measured" if device.backend in ("cpu", "cuda") else "passed"}
    assert {result.status for result in report.results if result.dtype == "bfloat16"} == {"unsupported"}


def test_plot_keeps_outside_text_as_text():
    report = ulp.sweep(["exp", "log"], ["float32"], "cpu")
    report.description = "<script>&\x01</script>"
    page = ElementTree.fromstring(ulp.plot(report))
    assert "<script>&</script>" in "".join(page.itertext())
    assert len(page.findall("{*}g")) == 2 and not page.findall(".//{*}script")
    assert page.findall("{*}g/{*}path")[0].get("d").count("M") == np.count_nonzero(report.results[0].profile) > 20


def dashed_lines(report):
    page = ElementTree.fromstring(ulp.plot(report))
    return [path.get("d") for path in page.findall(".//{*}path[@stroke-dasharray]")], " ".join(page.itertext())


def test_a_limit_that_varies_is_drawn_and_given_at_the_worst_input(monkeypatch, capsys):
    """Vulkan's tanh is inherited from sinh / cosh, so near zero it may return zero."""
    monkeypatch.setattr(measuring, "opencl_limit", lambda name, dtype: Precision(dtype).limits()[name])
    monkeypatch.setattr(
        measuring, "own_formula", lambda call: lambda x: ir.where(abs(x) < 1e-30, x + 1e-8, math.tanh(x))
    )
    report = ulp.sweep(["tanh"], ["float32"], "cpu")
    (result,) = report.results
    assert result.status == "passed" and 1e30 < result.error < result.worst.limit < np.inf
    (line,), text = dashed_lines(report)
    assert len({point.split()[1] for point in line.split("L")[1:]}) > 20
    assert all(words in text for words in ("at the worst input", "ULPs", "input", "1e+20"))
    assert run("tanh", "--dtype", "float32") == 0
    assert f"inherited ({result.worst.limit:.3g} at the worst input)" in capsys.readouterr().out


def test_the_plot_draws_a_limit_or_says_that_there_is_none():
    lines, text = dashed_lines(ulp.sweep(["exp"], ["float32"], "cpu", native=True))
    assert not lines and "The API sets no limit" in text and "dashed" not in text
    lines, text = dashed_lines(ulp.sweep(["exp", "floor"], ["float32"], "cpu"))
    assert len(lines) == 2 and "dashed" in text


def test_command_reports_and_plots(tmp_path, capsys):
    assert run("exp", "fdim", "--json", "--plot", tmp_path / "errors.svg") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["format"] == 1 and report["counts"]["passed"] == 6
    assert 0.5 < report["results"][0]["ulp"] <= report["results"][0]["limit"] == 3
    assert len(ElementTree.parse(tmp_path / "errors.svg").findall("{*}g")) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tanhh"], "did you mean 'tanh'"),
        (["exp", "--dtype", "flaot16"], "did you mean 'float16'"),
        (["exp", "--device", "cpuu"], "did you mean 'cpu'"),
        (["exp", "--seed", "-1"], "seed must not be negative"),
        (["--plot", "exp"], "ends in .svg"),
        (["--plot", "no/such/folder.svg"], "no folder"),
        (["rootn", "--native"], "nothing to measure"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        run(*arguments)
