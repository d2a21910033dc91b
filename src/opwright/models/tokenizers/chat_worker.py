"""The child process of chat.py: a request on standard input, the text on standard output. It imports no opwright."""

import contextlib
import json
import sys
import time
from typing import Any, NoReturn


def _limit(seconds: int, memory: int) -> None:
    if sys.platform != "win32":
        import resource

        # The time spent so far, on imports and the request, is not the template's.
        seconds += round(time.process_time())
        for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_AS, memory)):
            with contextlib.suppress(ValueError, OSError):  # already lower, or not offered by this system
                resource.setrlimit(kind, (most, most))


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Templates expect plain JSON, where Jinja's own filter escapes it for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render(request: dict[str, Any]) -> str:
    sys.path += request["path"]
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """`{% generation %}` marks the assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: time.strftime(form)}
    _limit(request["seconds"], request["memory"])
    chunks = []
    size = 0
    for chunk in environment.from_string(request["template"]).generate(request["variables"]):
        chunks.append(chunk)
        size += len(chunk)
        if size > request["characters"]:
            _refuse(f"its output is over the limit of {request['characters']} characters")
    return "".join(chunks)


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(_render(json.load(sys.stdin.buffer)).encode(errors="surrogatepass"))
    except MemoryError:
        sys.exit("it ran out of the memory that it may use")
    except Exception as error:
        sys.exit(" ".join(str(error)[:300].split()) or type(error).__name__)
