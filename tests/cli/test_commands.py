"""The dispatcher, and `opwright devices`."""

import json
import os
import signal
import subprocess
import sys
import warnings

import pytest

import opwright as ow
from opwright import backends
from opwright.cli import main


def test_version(opwright):
    done = opwright("--version")
    assert (done.returncode, done.stdout) == (0, f"opwright {ow.__version__}\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required"),
        ("chek", "did you mean 'check'"),
        ("devices --jsn", "--jsn"),
        ("devices --device cpuu", "did you mean 'cpu'"),
        ("check --device cpuu", "did you mean 'cpu'"),
        ("check --op matmull", "did you mean 'matmul'"),
        ("check --op SOFT_MAX", "did you mean 'softmax'"),
        ("check --seed x", "--seed"),
        ("check --seed -1", "-1"),
        ("check --jobs -1", "--jobs"),
        ("check --timeout nan", "--timeout"),
        ("check --case (", "not a regular expression"),
        ("check --device cpu --op add --case absent", "nothing was tested"),
        ("check --load absent.py", "absent.py"),
        ("check --html absent/page.html", "no folder 'absent'"),
        ("check --op add --record records", "--record needs every operator"),
        ("check --against troch", "did you mean 'torch'"),
        ("check --against ggml", "PATH_TO_LIBGGML"),
        ("check --against ggml=absent.so", "absent.so"),
        (f"check --against ggml={__file__}", "not a usable libggml"),
        ("support", "no folder of records"),
    ],
)
def test_bad_input_is_one_line_and_status_2(words, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_only_the_command_that_is_called_is_imported():
    code = "import sys, opwright.cli; opwright.cli.main(['devices', '--device', 'cpu']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "opwright.cli.devices" in modules
    assert not {"opwright.check", "opwright.models", "opwright.cli.ulp"} & set(modules)


def test_a_closed_pipe_is_quiet():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "opwright", "devices", "--device", "cpu"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


@pytest.mark.parametrize(
    ("redirection", "status", "message"),
    [(">&-", 0, ""), (">/dev/full", 2, "opwright: [Errno 28] No space left on device\n")],
)
def test_output_that_cannot_be_written(redirection, status, message):
    command = ["sh", "-c", f'"$0" -m opwright devices --device cpu {redirection}', sys.executable]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (status, message)


def test_a_message_keeps_the_spaces_of_a_path(capsys):
    assert main(["check", "--html", "two  spaces/page.html"]) == 2
    assert "'two  spaces'" in capsys.readouterr().err


def test_ctrl_c_stops_a_native_call(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import hashlib\nprint(flush=True)\nhashlib.pbkdf2_hmac('sha1', b'', b'', 2**31 - 1)"
    )
    with subprocess.Popen(
        [sys.executable, "-m", "opwright", "check", "--load", tmp_path / "stuck.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
    ) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[1] == b""
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT


def test_devices_lists_each_device_and_each_problem(capsys, monkeypatch):
    monkeypatch.setitem(backends._found, "cuda", backends.Status((), "install a driver"))
    assert main(["devices", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [device["name"] for device in report["devices"]] == [device.name for device in ow.devices()]
    assert [x["float_mode"] for x in report["devices"]] == [x.float_mode or None for x in ow.devices()]
    assert report["unavailable"]["cuda"] == "install a driver"
    assert main(["devices"]) == 0
    text = capsys.readouterr().out
    assert "cuda is unavailable: install a driver" in text
    assert f"{report['default']} (default)" in text


@pytest.mark.skipif(sys.platform != "linux", reason="left out: it limits the address space")
@pytest.mark.parametrize("megabytes", [350, 450, 550])
def test_a_cap_on_memory_gives_one_line(megabytes):
    script = f"""
import resource, runpy
resource.setrlimit(resource.RLIMIT_AS, ({megabytes} << 20, {megabytes} << 20))
runpy.run_module("opwright", run_name="__main__")
"""
    ow.models.load("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu")  # so that it is downloaded
    command = [sys.executable, "-c", script, "generate", "Hi", "--max-tokens", "2", "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) or (result.returncode == 0 and result.stdout)


@pytest.mark.parametrize(
    ("error", "line"),
    [(MemoryError(), "out of memory"), (ImportError("x.so: no room"), "cannot load a library: x.so: no room")],
)
def test_memory_that_runs_out_in_a_library_gives_one_line(monkeypatch, capsys, error, line):
    def run(args):
        warnings.warn("odd", stacklevel=1)
        raise error

    monkeypatch.setattr("opwright.cli.devices.run", run)
    assert main(["devices"]) == 2
    assert capsys.readouterr().err == f"opwright: warning: odd\nopwright: {line}\n"
