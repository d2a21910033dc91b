"""The child process of templates.py. It answers lines of JSON until one fails, and imports no opwright.

Its argument is the path of system/limits.py.
"""

import json
import re
import runpy
import signal
import sys
import time
from collections.abc import Callable, KeysView, ValuesView
from functools import lru_cache, partial
from typing import Any, NoReturn


def _strftime(form: str) -> str:
    """Templates use glibc's `%-d`, a number with no padding, which not every C library has."""

    def unpadded(field: re.Match[str]) -> str:
        return (time.strftime(f"%{field[1]}").lstrip("0 ") or "0") if field[1] else field[0]

    return time.strftime(re.sub(r"%%|%-([a-zA-Z])", unpadded, form))


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class _Masking:
    """String operations that treat each stand-in as the character that it replaces, and keep it in their result."""

    QUERIES = ("startswith", "endswith", "find", "rfind", "index", "rindex", "count")
    SPLITS = ("split", "rsplit", "partition", "rpartition")
    STRIPS = ("strip", "lstrip", "rstrip", "removeprefix", "removesuffix")

    def __init__(self, stand_ins: dict[str, str]) -> None:
        self._stand_ins = stand_ins
        self._table = str.maketrans(stand_ins)

    def unmask(self, value: Any) -> Any:
        if isinstance(value, str):
            return value.translate(self._table)
        if isinstance(value, dict):
            return {self.unmask(key): self.unmask(item) for key, item in value.items()}
        if isinstance(value, KeysView | ValuesView):
            return [self.unmask(item) for item in value]
        return type(value)(map(self.unmask, value)) if type(value) in (list, tuple) else value

    def call(self, text: str, method: str, *args: Any, **options: Any) -> Any:
        if method == "replace":
            return self.replace(text, *args, **options)
        plain = self.unmask(text)
        result = getattr(plain, method)(*map(self.unmask, args), **options)
        if method in self.STRIPS:
            start = len(plain) - len(result) if method in ("lstrip", "removeprefix") else plain.index(result)
            return text[start : start + len(result)]
        if method in self.SPLITS:
            # A stand-in is one character for one, so each piece lies at the same place in the masked text.
            gap = len(args[0] or "") if args and method.endswith("split") else 0
            pieces = []
            start = 0
            for piece in result:
                start = plain.index(piece, start)
                pieces.append(text[start : start + len(piece)])
                start += len(piece) + gap
            return type(result)(pieces)
        return result

    def replace(self, text: Any, old: Any, new: Any, count: int | None = None) -> str:
        most = -1 if count is None else count
        if old == "":
            return str(text).replace("", str(new), most)
        return str(new).join(self.call(str(text), "split", str(old), most))

    def to_json(self, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        """Templates expect plain JSON, where Jinja's own filter escapes it for HTML."""
        text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
        for stand_in, original in self._stand_ins.items() if ensure_ascii else ():
            text = text.replace(
                json.dumps(stand_in)[1:-1], stand_in if original.isascii() else json.dumps(original)[1:-1]
            )
        return text


def _environment(masking: _Masking) -> Any:
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Environment(ImmutableSandboxedEnvironment):
        def call(self, context: Any, function: Any, /, *args: Any, **options: Any) -> Any:
            text = getattr(function, "__self__", None)
            if type(text) is str and function.__name__ in (
                *masking.QUERIES,
                *masking.SPLITS,
                *masking.STRIPS,
                "replace",
            ):
                function = partial(masking.call, text, function.__name__)
                options = {name: value for name, value in options.items() if not name.startswith("_")}  # Jinja's own
            return super().call(context, function, *args, **options)

    class Generation(Extension):
        """`{% generation %}` marks the assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation])
    environment.filters |= {"tojson": masking.to_json, "replace": masking.replace, "unmask": masking.unmask}
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _strftime}
    return environment


def _compile(environment: Any, source: str) -> Any:
    """Unmask both sides of every comparison, which includes `in`."""
    from jinja2 import nodes

    tree = environment.parse(source)
    for comparison in list(tree.find_all(nodes.Compare)):
        for side in (comparison, *comparison.ops):
            side.expr = nodes.Filter(side.expr, "unmask", [], [], None, None, lineno=comparison.lineno)
    return environment.from_string(tree.set_environment(environment))


def _render(template: Any, variables: dict[str, Any], most: int) -> str:
    chunks = []
    size = 0
    for chunk in template.generate(variables):
        chunks.append(chunk)
        size += len(chunk)
        if size > most:
            _refuse(f"its output is over the limit of {most} characters")
    return "".join(chunks)


@lru_cache(8)
def _template(source: str, stand_ins: tuple[tuple[str, str], ...]) -> Any:
    return _compile(_environment(_Masking(dict(stand_ins))), source)


def _serve(request: dict[str, Any], limit: Callable[[int, int], object]) -> list[str]:
    sys.path += [entry for entry in request["path"] if entry not in sys.path]
    limit(request["seconds"], request["memory"])
    template = _template(request["template"], tuple(request["stand_ins"].items()))
    return [_render(template, variables, request["characters"]) for variables in request["runs"]]


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, whose end closes the input
    limit = runpy.run_path(sys.argv[1])["limit"]
    try:
        for line in sys.stdin.buffer:
            print(json.dumps(_serve(json.loads(line), limit)), flush=True)
    except MemoryError:
        sys.exit("it ran out of the memory that it may use")
    except Exception as error:
        sys.exit(" ".join(str(error)[:300].split()) or type(error).__name__)
