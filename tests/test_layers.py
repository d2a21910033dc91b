"""The rules that keep operators, back ends and models apart. They are read from the source, lazy imports included."""

import ast
import builtins
import math
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import opwright
from opwright.backends import BACKENDS
from opwright.ops import everything
from opwright.ops.definition import OPERATORS

ROOT = Path(opwright.__file__).parent
#: Each may import itself and those before it.
LAYERS = (
    *("system", "errors", "lifetime", "sizes", "ir", "quant", "backends", "kernels", "tensors", "compiler", "runtime"),
    *("lang", "schedules", "ops", "passes", "interchange", "graph", "check", "frontends", "onnx", "models"),
    *("server", "ray", "bench", "tune", "cli"),
)
#: The first layer that may use the package's own namespace, which imports the operators.
PUBLIC = "check"
#: The only ways up. A tensor may stand for a traced node, and its methods are shorthand for operators and transfers.
#: A compiled function runs the passes, which are written with operators.
UPWARD = {
    "runtime/compiled.py": {"opwright.passes.optimize"},
    "tensors/tracing.py": {"opwright.compiler.trace.Trace"},
    "tensors/tensor.py": {"opwright", "opwright.compiler.trace.Node"},
    "tensors/state.py": {"opwright"},
}
FRAMEWORKS = {"torch", "triton", "cupy"}
DRIVERS = {"llvmlite", "cuda", "vulkan", "pyopencl", "dpctl"}
#: Modules and names that only some systems have, or that ask which system this is.
OF_ONE_SYSTEM = re.compile(
    r"""(resource|fcntl|termios|tty|pty|pwd|grp|readline|curses|select|shlex|winreg|msvcrt|_winapi)(\..*)?
    |sys\.(platform|getwindowsversion)|platform\.(system|uname|mac_ver|win32_ver|libc_ver)
    |os\.(name|uname|fork\w*|register_at_fork|sysconf|sched_\w+|[gs]ete?[ug]id|killpg|setsid|nice|wait\w*|getloadavg
        |p(read|write)v?|posix_\w+|mkfifo|fchmod|chown|statvfs|symlink|add_dll_directory|O_(NONBLOCK|CLOEXEC|BINARY))
    |signal\.(SIG(?!INT$|TERM$|_)\w+|strsignal|alarm|pause|setitimer|pthread_\w+)
    |mmap\.(MAP|MADV|PROT)_\w+
    |ctypes\.(c_u?long|windll|WinDLL|wintypes)
    |socket\.AF_UNIX|time\.clock_gettime\w*|multiprocessing\.connection\.(Pipe)?Connection""",
    re.VERBOSE,
)
CORE_TYPES = (opwright.Tensor, opwright.State, type(opwright.compile(len)))


@cache
def sources(*layers):
    paths = [path for layer in layers for path in (*ROOT.glob(f"{layer}.py"), *(ROOT / layer).rglob("*.py"))]
    return {str(path.relative_to(ROOT)): ast.parse(path.read_text(encoding="utf-8")) for path in paths}


def imports(tree):
    """The dotted name of everything that is imported. A relative import keeps its dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


def strings(tree):
    return (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))


def upward_imports(tree, layer):
    for name in imports(tree):
        package, part, *_ = *name.split("."), ""
        needs = part if part in LAYERS else PUBLIC
        if not package or (package == "opwright" and LAYERS.index(needs) > LAYERS.index(layer)):
            yield name


def uses_of_back_ends(tree):
    """The type `Device` is the contract, and no back end."""
    for name in imports(tree):
        ours = name.startswith("opwright.backends") and name != "opwright.backends.device.Device"
        if ours or name.partition(".")[0] in DRIVERS:
            yield name
    yield from (text for text in strings(tree) if text.partition(":")[0] in BACKENDS)
    yield from (f".{n.attr}" for n in ast.walk(tree) if isinstance(n, ast.Attribute) and n.attr == "backend")


def reads_of_the_hardware(tree):
    """What a schedule is chosen by: a device's capabilities, and the measured thresholds."""
    words = {"capabilities", "Capabilities", "is_cpu", "tuning"}
    yield from (name for name in imports(tree) if words & set(name.split(".")))
    for node in ast.walk(tree):
        yield from words & {getattr(node, field, None) for field in ("id", "attr")}


def named_operators(tree, names):
    words = {word for text in strings(tree) if " " not in text for word in re.findall(r"\w+", text)}
    for node in ast.walk(tree):
        words.update(getattr(node, field) for field in ("id", "attr", "name") if hasattr(node, field))
    return names & words


def private_uses(tree):
    for name in imports(tree):
        package, part, *_ = *name.split("."), ""
        if package == "opwright" and part not in ("", "system", "errors", "lifetime", *opwright.__all__):
            yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner = node.value.id if isinstance(node.value, ast.Name) else ""
            if owner in ("ow", "opwright") and node.attr not in (*opwright.__all__, "__version__"):
                yield f"{owner}.{node.attr}"
            elif owner != "self" and re.match("_[a-z]", node.attr) and any(hasattr(t, node.attr) for t in CORE_TYPES):
                yield f".{node.attr}"


def uses_of_one_system(tree):
    dotted = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    modules = {name.partition(".")[0] for name in imports(tree)}
    names = (name for name in (*imports(tree), *dotted) if name.partition(".")[0] in modules)
    yield from filter(OF_ONE_SYSTEM.fullmatch, names)
    yield from (text for text in strings(tree) if re.match(r"/(dev|proc|sys|tmp|etc|usr)(/|$)", text))
    for node in ast.walk(tree):
        words = {getattr(node, field, None) for field in ("attr", "arg")}
        yield from words & {"madvise", "add_signal_handler", "pass_fds", "preexec_fn", "creationflags"}
        if isinstance(node, ast.Call) and "CDLL" in (getattr(node.func, field, None) for field in ("id", "attr")):
            yield from (ast.unparse(node) for file in node.args[:1] if isinstance(file, ast.Constant))


def text_in_the_locales_encoding(tree):
    """Calls that leave the encoding to the system, which on Windows is an old code page."""
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
        options = {keyword.arg for keyword in call.keywords}
        modes = [text for arg in call.args for text in strings(arg) if re.fullmatch(r"[rwax][bt+]*", text)]
        opens = name == "open" and isinstance(call.func, ast.Name) and not any("b" in mode for mode in modes)
        if (opens or name in ("read_text", "write_text")) and "encoding" not in options:
            yield ast.unparse(call)


def faults(rule, *layers):
    assert sources(*layers)
    return {path: found for path, tree in sources(*layers).items() if (found := sorted(rule(tree)))}


def test_every_module_is_in_a_layer():
    present = {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")}
    assert present - {"__init__", "__main__"} <= set(LAYERS)


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if sources(layer)])
def test_a_layer_imports_only_those_before_it(layer):
    allowed = {path: sorted(names) for path, names in UPWARD.items() if path.startswith(f"{layer}/")}
    assert faults(lambda tree: upward_imports(tree, layer), layer) == allowed


def test_a_tensor_calls_up_only_to_operators_and_interchange():
    def reached(tree):
        uses = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
        return {node.attr for node in uses if getattr(node.value, "id", "") == "ow"} - set(opwright.ops.NAMES)

    assert faults(reached, "tensors") == {
        "tensors/tensor.py": ["graph", "interchange"],
        "tensors/state.py": ["interchange"],
    }


def test_the_lazy_table_of_operators_agrees_with_their_imports():
    homes = {name: getattr(everything, name) for name in everything.__all__}
    assert homes == {name: opwright.ops.find(name) for name in opwright.ops.NAMES}
    assert {name for name, operator in OPERATORS.items() if operator.__module__.startswith("opwright.")} <= set(homes)


def test_operators_and_templates_know_no_back_end():
    assert not faults(uses_of_back_ends, "ir", "quant", "kernels", "lang", "schedules", "ops")


def test_operators_hold_no_schedule():
    assert not faults(reads_of_the_hardware, "ops")


def test_back_ends_name_no_operator():
    # Back ends print the kernel language, so its words are theirs too, as are NumPy's and Python's own.
    instructions = {word for tree in sources("ir").values() for word in named_operators(tree, set(OPERATORS))}
    names = set(OPERATORS) - instructions - {*dir(np), *dir(math), *dir(builtins)}
    assert {"interpolate", "pad_reflect_1d", "rms_norm", "attention", "rope"} <= names
    assert not faults(lambda tree: named_operators(tree, names), "backends")


def test_only_one_package_knows_the_system():
    assert not faults(uses_of_one_system, "__init__", *(layer for layer in LAYERS if layer != "system"))


def test_text_files_name_their_encoding():
    assert not faults(text_in_the_locales_encoding, *(layer for layer in LAYERS if layer != "system"))


def test_models_use_only_the_public_interface():
    assert not faults(private_uses, "models")


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        (lambda tree: upward_imports(tree, "kernels"), "def f():\n from opwright.tensors.tensor import Tensor"),
        (lambda tree: upward_imports(tree, "kernels"), "from opwright import ir, ops"),
        (lambda tree: upward_imports(tree, "ops"), "import opwright as ow"),
        (lambda tree: upward_imports(tree, "ir"), "from ..ops import add"),
        (uses_of_back_ends, "from opwright.backends.cuda import printer"),
        (uses_of_back_ends, "from opwright import backends"),
        (uses_of_back_ends, "fast = name == 'cuda:0'"),
        (uses_of_back_ends, "table[x.device.backend]"),
        (lambda tree: upward_imports(tree, "schedules"), "from opwright.ops.scan import cumsum"),
        (reads_of_the_hardware, "lanes = x.device.capabilities.vector_lanes"),
        (reads_of_the_hardware, "lanes = ir.capabilities().vector_lanes"),
        (reads_of_the_hardware, "rows = 4 if target.is_cpu else 32"),
        (reads_of_the_hardware, "from opwright.kernels import tuning as measured"),
        (reads_of_the_hardware, "from opwright.kernels.tuning import SCAN_COLUMN_BLOCK"),
        (lambda tree: named_operators(tree, {"rope"}), "special = kernel.name.startswith('rope')"),
        (private_uses, "from opwright.compiler.trace import Node"),
        (private_uses, "ow.graph.trace"),
        (private_uses, "weight._layout"),
        (uses_of_one_system, "import resource"),
        (uses_of_one_system, "from os import register_at_fork"),
        (uses_of_one_system, "import sys\nfast = sys.platform.startswith('linux')"),
        (uses_of_one_system, "import signal\nstatus = 128 + signal.SIGPIPE"),
        (uses_of_one_system, "from ctypes import c_long"),
        (uses_of_one_system, "ctypes.CDLL(None).syscall(1)"),
        (uses_of_one_system, "CDLL('libcuda.so.1')"),
        (uses_of_one_system, "Popen(command, pass_fds=[3])"),
        (uses_of_one_system, "pages.madvise(4)"),
        (uses_of_one_system, "Path(f'/proc/{pid}/maps')"),
        (text_in_the_locales_encoding, "open(path, 'w')"),
        (text_in_the_locales_encoding, "path.read_text()"),
    ],
)
def test_the_rules_notice_a_breach(rule, code):
    assert list(rule(ast.parse(code)))


def modules_after(code):
    script = f"import sys\n{code}\nprint('\\n', *sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {name.partition(".")[0] for name in result.stdout.splitlines()[-1].split()}


def test_importing_loads_no_driver_and_no_framework():
    loaded = modules_after("import opwright")
    assert "opwright" in loaded and not loaded & (DRIVERS | FRAMEWORKS)


def test_an_operator_is_defined_when_it_is_first_used():
    code = """
import os, opwright as ow
from opwright.ops.definition import OPERATORS
assert not OPERATORS
for name in {module: name for name, module in ow.ops._HOMES.items()}.values():  # each file may be the first
    if not os.fork():
        os._exit(not callable(getattr(ow, name)))
    assert os.wait()[1] == 0, name
assert (ow.tensor([1.0], device="cpu") + 1).item() == 2 and "add" in OPERATORS and "conv2d" not in OPERATORS
assert ow.to_blocks(ow.ones(32, device="cpu"), "q8_0").size == 34 and "conv2d" not in OPERATORS
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_generating_loads_no_framework():
    loaded = modules_after("from opwright.cli import main\nassert main(['generate', 'Hi', '--max-tokens', '2']) == 0")
    assert "opwright" in loaded and not loaded & FRAMEWORKS
