"""Windows' own Python, wheels and C runtime, under Wine. scripts/setup-windows installs them."""

import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
import pytest
from models import tiny

import opwright as ow
from opwright.backends.builtin_math import C_FUNCTIONS
from opwright.check.support import built_in
from opwright.cli import main

ROOT = Path(__file__).parents[2]
INSTALLED = ROOT / ".venv/windows"
PYTHON = ROOT / "scripts/windows-python"
#: No code page has all of these letters.
FOREIGN = "é Ж 語"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@contextmanager
def _started(command, **options):
    with subprocess.Popen(list(map(str, command)), **PIPES | options) as process:
        try:
            yield process
        finally:
            process.terminate()


class Windows:
    """Runs its Python. Paths are written as on Linux, which to Wine is the current drive."""

    def __init__(self, environment):
        self._environment = environment

    def start(self, *words, **options):
        return _started([PYTHON, *words], env=self._environment, **options)

    def python(self, *words, status=0, data=b""):
        """Its output and then its complaints, with Linux's newlines."""
        with self.start(*words) as process:
            text = b"".join(process.communicate(data, timeout=900)).decode().replace("\r\n", "\n")
        assert process.returncode == status, text
        return text

    def opwright(self, *words, **options):
        return self.python("-m", "opwright", *words, **options)


def _own_prefix(folder):
    """It shares the installed one's files, and has its own Wine server, so that test processes do not meet."""
    for name in ("drive_c", "dosdevices"):
        (folder / name).symlink_to(INSTALLED / "prefix" / name)
    for name in ("system.reg", "user.reg", "userdef.reg", ".update-timestamp"):
        shutil.copy(INSTALLED / "prefix" / name, folder)
    return str(folder)


@pytest.fixture(scope="session")
def windows(tmp_path_factory):
    if not ((INSTALLED / "installed.toml").exists() and shutil.which("wine") and shutil.which("Xvfb")):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("install wine, wine64 and xvfb, and run scripts/setup-windows")
    prefix = _own_prefix(tmp_path_factory.mktemp("wine"))
    with _started(["Xvfb", "-displayfd", 1, "-nolisten", "tcp"], stderr=subprocess.DEVNULL) as screen:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        environment |= {"OPWRIGHT_TEST_WINEPREFIX": prefix, "DISPLAY": f":{int(screen.stdout.readline())}"}
        windows = Windows(environment | {"OPWRIGHT_DEVICE": "cpu"})
        # Wine's services hold the first program's pipes open, and end soon after the last program.
        with windows.start("-uc", "import sys; print(sys.platform); input()") as first:
            assert first.stdout.readline() == b"win32\r\n"
            yield windows
            subprocess.run(["wineserver", "--kill"], env=os.environ | {"WINEPREFIX": prefix}, check=True)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / FOREIGN
    folder.mkdir()
    return tiny.write_model(folder)


SAMPLE = """
import sys
from pathlib import Path
from opwright.check import records, session
from opwright.check.selection import Selection

(job,) = session.jobs("cpu", None, [], [], seed=0)
report = session.run_job(job, Selection(), workers=2, timeout=300, progress=None)
assert report.passed, report
assert not list(records.contradictions(report, records.read_all(Path(sys.argv[1]))))
print(*sorted(report.by_operator()))
"""


@pytest.mark.long
def test_the_sample_passes_in_workers(windows):
    assert windows.python("-c", SAMPLE, ROOT / "records").split() == built_in()


def test_vulkan(windows):
    words = ("--device", "vulkan", "--op", "add,matmul,softmax", "--case", "/0/float32/contiguous$", "--jobs", 0)
    assert "3 passed, 0 failed, 0 unsupported" in windows.opwright("check", *words)


def test_the_c_functions_link_and_a_large_stack_frame_is_probed(windows):
    code = """
import sys
from opwright.backends.cpu import host, jit

for kind, suffix in (("float", "f"), ("double", "")):
    for name in (name + suffix for name in sys.argv[1:]):
        call = f"define void @calls.{name}() {{ call {kind} @{name}() ret void }} declare {kind} @{name}()"
        jit.link(jit.compile_object(call, host.host_processor()))

import ctypes
frame = "define i8 @frame() { %all = alloca [1048576 x i8] store volatile i8 7, ptr %all "
jit.link(jit.compile_object(frame + "%x = load volatile i8, ptr %all ret i8 %x }", host.host_processor()))
print(ctypes.CFUNCTYPE(ctypes.c_int8)(jit.address_of("frame"))())
"""
    assert windows.python("-c", code, *C_FUNCTIONS) == "7\n"


FAULTY = """
import faulthandler, time
import opwright as ow

def reference(x):
    if x.size == 6:
        faulthandler._read_null()
    if x.size == 7:
        time.sleep(1000)
    return x + x

@ow.op(reference=reference, accuracy=ow.EXACT, dtypes=("int32",), cases=[ow.case(ow.data(n)) for n in (5, 6, 7, 8)])
def faulty(x):
    return x + x
"""


def test_a_crash_and_a_hang_each_fail_one_trial(windows, tmp_path):
    (file := tmp_path / "mine.py").write_text(FAULTY)
    words = ("--load", file, "--case", "contiguous$", "--jobs", 1, "--timeout", 8, "--json")
    report, _ = json.JSONDecoder().raw_decode(windows.opwright("check", *words, status=1))
    trials = report["runs"][0]["trials"]
    assert [trial["status"] for trial in trials] == ["passed", "failed", "failed", "passed"]
    assert "exception 0xC0000005" in trials[1]["message"] and "hung" in trials[2]["message"]


def test_a_printed_command_survives_the_command_prompt(windows):
    code = """
import json, subprocess, sys
from opwright.system.console import command_line

echo = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
subprocess.run(command_line([*echo, *json.load(sys.stdin)]), shell=True, check=True)
"""
    words = [r"^add/0/int32/broadcast\-last$", "a|b&c", "C:\\My files\\", '{"input": "Hello"}', ""]
    assert json.loads(windows.python("-c", code, data=json.dumps(words).encode())) == words


def test_generate_says_what_it_says_on_linux(windows, model, capsys):
    words = ["generate", FOREIGN, "--model", str(model), "--device", "cpu", "--temperature", "0", "--max-tokens", "24"]
    assert main(words) == 0
    answer = capsys.readouterr().out
    assert not answer.isascii() and windows.opwright(*words).startswith(answer)


def test_generate_ends_quietly_when_its_reader_goes(windows, model):
    with windows.start("-m", "opwright", "generate", "Hi", "--model", model, stdin=subprocess.DEVNULL) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(300)) == (b"", 128 + signal.SIGPIPE)


def test_convert_replaces_a_file_with_the_bytes_that_linux_writes(windows, model, tmp_path_factory):
    ours, theirs = (tmp_path_factory.mktemp(system) / "tiny.gguf" for system in ("linux", "windows"))
    ow.models.convert(model, ours, "q8_0", "cpu")
    theirs.write_text("an older file")
    windows.opwright("convert", model, theirs)
    assert theirs.read_bytes() == ours.read_bytes()
    assert list(theirs.parent.iterdir()) == [theirs]


def test_an_onnx_model_with_external_weights(windows, tmp_path):
    import onnx.parser

    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((5, 64), (64, 48)))
    graph = "g (float[n, 64] x) => (float[n, 48] y, int64[n, 1] best) { z = MatMul(x, w) y = Relu(z) "
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph} best = ArgMax<axis=1>(y) }}')
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True)
    np.save(tmp_path / "x.npy", x)
    windows.opwright("run", tmp_path / "model.onnx", "-i", f"x=Z:{tmp_path}/x.npy", "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as out:
        np.testing.assert_allclose(out["y"], np.maximum(x @ w, 0), atol=1e-4)
        np.testing.assert_array_equal(out["best"][:, 0], (x @ w).argmax(1))


def _reset_connections(port):
    for _ in range(50):
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def test_the_server_outlives_resets_streams_keeps_its_port_and_stops_on_ctrl_c(windows, model):
    messages = [{"role": "user", "content": FOREIGN}]
    expected = "".join(ow.models.load(model, device="cpu").generate(messages, max_tokens=16, temperature=0))
    body = json.dumps({"messages": messages, "max_tokens": 16, "temperature": 0, "stream": True}).encode()
    flags = ("--model", model, "--quantize", "none", "--port", 0, "--no-warm-up")
    with windows.start("-m", "opwright", "serve", *flags) as server:
        url, port = re.match(r"Serving at (http://127\.0\.0\.1:(\d+)/v1)", server.stdout.readline().decode()).groups()
        _reset_connections(int(port))
        request = Request(f"{url}/chat/completions", body, {"Content-Type": "application/json"})
        with urlopen(request, timeout=300) as reply:
            chunks = [json.loads(line[6:]) for line in reply if line.startswith(b"data: {")]
        assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == expected
        refusal = windows.opwright("serve", "--port", port, status=2)
        assert "cannot listen" in refusal and "Unknown error" not in refusal
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == 0 and b"Traceback" not in server.stderr.read()


def test_a_pipe_is_copied_so_that_a_reader_can_seek(windows):
    code = """
from opwright.models.media.opening import STDIN, open_media

with open_media("audio", STDIN) as file:
    print(file.seek(0, 2), file.seek(99_996), file.read())
"""
    assert windows.python("-c", code, data=b"a\r\n\x1a" * 25_000) == "100000 99996 b'a\\r\\n\\x1a'\n"


def test_a_template_has_limits_and_reports_in_any_language(windows):
    """Wine checks a job's limits and then ignores them, so this cannot show that they bite."""
    code = """
import sys
from opwright.models.tokenizers.templates import render
from opwright.system.limits import limit

assert limit(100, 1 << 40)
print(*render("{{ strftime_now('%-m') | int in range(1, 13) }}", [{}]))
try:
    render("{{ raise_exception(text) }}", [{"text": sys.argv[1]}])
except Exception as error:
    print(str(error).endswith(sys.argv[1]))
"""
    assert windows.python("-c", code, FOREIGN) == "True\nTrue\n"


def test_opencl_functions_are_found_in_the_loader_of_pyopencls_wheel(windows):
    code = "from opwright.backends.opencl.driver import entry; print(entry('clFinish')(None))"
    assert windows.python("-c", code) == "-36\n"  # CL_INVALID_COMMAND_QUEUE


def test_native_calls_follow_the_calling_convention(windows):
    code = "import runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]]()"
    test = "test_narrow_arguments_reach_a_callee_with_its_true_signature"
    windows.python("-c", code, Path(__file__).with_name("test_calling_convention.py"), test)
