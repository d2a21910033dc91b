"""The `opwright` command. Each subcommand is a module here with `add_arguments(parser)` and `run(args) -> int`."""

import difflib
import os
import signal
import sys
import threading
import warnings
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import NoReturn

import opwright
from opwright.cli.display import complain
from opwright.errors import ArgumentError, Error
from opwright.system import console

#: The summaries are here so that only the command that is called need be imported.
_COMMANDS = {
    "devices": "list the devices, and why a back end has none",
    "check": "judge every operator on a device against its reference",
    "ulp": "measure the worst error of each math function",
    "support": "write the table of operators from the records of real runs",
    "bench": "time operators and models",
    "tune": "search for the tilings that are fastest on a GPU, and keep them",
    "report": "write a device's facts, check and speed as one file, for a bug report",
    "run": "run an ONNX model, time it, and compare it with ONNX Runtime",
    "generate": "stream a language model's answer to a prompt",
    "serve": "serve models over HTTP, with OpenAI's API",
    "convert": "write a language model as a quantised GGUF file",
    "embed": "give the embeddings of texts, or the features of photos",
    "transcribe": "write the text of a recording",
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0 for good, 1 if a check failed, and 2 for bad usage or input."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
    console.use_unicode_output()
    try:
        with _interruptible(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(Warning(f"warning: {message}"))
            try:
                return _dispatch(list(sys.argv[1:] if argv is None else argv))
            finally:
                _flush()
    except (Error, OSError) as error:  # an OSError is the machine's, such as a full disk under the output
        if console.is_closed_pipe(error):
            return console.CLOSED_PIPE_STATUS
        complain(error)
        return 2
    except (MemoryError, ImportError) as error:  # a library's code takes memory too
        words = "out of memory" if isinstance(error, MemoryError) else "cannot load a library"
        complain(Error(f"{words}: {error}".removesuffix(": ")))
        return 2


def _flush() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        raise


def _dispatch(words: list[str]) -> int:
    called = words[0] if words else ""
    if called and not called.startswith("-") and called not in _COMMANDS:
        hint = "".join(f" (did you mean {near!r}?)" for near in difflib.get_close_matches(called, _COMMANDS, 1))
        raise ArgumentError(f"unknown command {called!r}{hint}; the commands are {', '.join(_COMMANDS)}")
    parser = _Parser(prog="opwright", description=opwright.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"opwright {opwright.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if name == called:
            module = import_module(f"{__name__}.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
    args = parser.parse_args(words)
    if called in ("check", "bench", "report"):  # their results must be those of the device that they name
        os.environ["OPWRIGHT_NO_FALLBACK"] = "1"
    return int(module.run(args))


@contextmanager
def _interruptible() -> Iterator[None]:
    """Python's own handler for Ctrl-C would wait for a native call to return."""
    handler = signal.getsignal(signal.SIGINT)
    ours = handler is signal.default_int_handler and threading.current_thread() is threading.main_thread()
    if ours:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGINT, handler)
