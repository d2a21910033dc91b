"""Serve language models, text encoders and Whisper over HTTP, with OpenAI's API."""

import argparse
import dataclasses
import gc
import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Mapping

from opwright import models
from opwright.cli.generate import DEFAULT_MODEL
from opwright.cli.model_options import add_model_options, devices, load_options
from opwright.errors import require, warn
from opwright.server import Limits, create_app, load_models
from opwright.server.catalog import Model, Task, task_of
from opwright.server.guard import is_loopback, require_key
from opwright.server.records import log
from opwright.server.running import listen, server_for, url_of
from opwright.system import console

KEY_VARIABLE = "OPWRIGHT_API_KEY"
#: The engine's thread waits so long for the GIL while the event loop has it, and its device may idle meanwhile.
_SWITCH_SECONDS = 0.0002
#: A first request for each task: its route, and its JSON.
_EXAMPLES: dict[Task, tuple[str, dict[str, object]]] = {
    "generation": ("chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 100}),
    "embedding": ("embeddings", {"input": "Hello"}),
    "reranking": ("rerank", {"query": "Which city?", "documents": ["Paris", "Cats"]}),
    "transcription": ("audio/transcriptions", {}),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on; 0.0.0.0 is all (default: %(default)s)")
    add("--port", type=int, default=8080, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"guards every route but /health (default: ${KEY_VARIABLE})")
    add("--allow-origin", action="append", default=[], metavar="URL", help="let this origin's web pages call it (CORS)")
    add("--alias", action="append", default=[], metavar="NAME", help="the name to serve a model by; one for each")
    add("--no-warm-up", action="store_true", help="start at once, and compile as requests come")
    add_model_options(parser, models.LanguageModel, DEFAULT_MODEL, several=True)
    add = parser.add_argument_group("batching").add_argument
    add("--max-streams", type=int, metavar="N", help="sequences in a step (default: 64 on a GPU, 16 on a CPU)")
    add("--context", type=int, metavar="TOKENS", help="the most in a prompt and its answer (default: the model's)")
    add("--cache-tokens", type=int, metavar="TOKENS", help="the size of the KV cache, which all streams share")
    add("--no-prefix-cache", action="store_true", help="never reuse the start of an earlier prompt")
    add = parser.add_argument_group("limits").add_argument
    for limit in dataclasses.fields(Limits):
        flag = f"--max-{limit.name.replace('_', '-')}"
        meaning = f"{limit.metadata['meaning']} (default: %(default)s)"
        add(flag, type=type(limit.default), default=limit.default, metavar="N", help=meaning)


def run(args: argparse.Namespace) -> int:
    limits = Limits(**{limit.name: getattr(args, f"max_{limit.name}") for limit in dataclasses.fields(Limits)})
    key = (os.environ.get(KEY_VARIABLE) or None) if args.api_key is None else args.api_key
    require_key(key)
    names = args.model or [DEFAULT_MODEL]
    aliases = args.alias or names
    require(
        not args.alias or len(set(aliases)) == len(aliases) == len(names), "each --model needs an --alias of its own"
    )
    with listen(args.host, args.port) as listener:
        if key is None and not is_loopback(listener.getsockname()[0]):
            warn(f"anyone who can reach {args.host} can use this server; set --api-key or {KEY_VARIABLE}")
        served = dict(zip(aliases, _load(names, args).values()))
        _serve(served, listener, key, limits, args.allow_origin)
    return 0


def _load(names: list[str], args: argparse.Namespace) -> dict[str, Model]:
    print(f"opwright: loading {', '.join(names)}{'' if args.no_warm_up else ', and compiling'}", file=sys.stderr)
    return load_models(
        names,
        devices(args),
        context=args.context,
        warm_up=not args.no_warm_up,
        max_streams=args.max_streams,
        cache_tokens=args.cache_tokens,
        prefix_cache=not args.no_prefix_cache,
        **load_options(args, models.LanguageModel),
    )


def _serve(
    served: Mapping[str, Model], listener: socket.socket, key: str | None, limits: Limits, origins: list[str]
) -> None:
    server = server_for(create_app(served, api_key=key, limits=limits, origins=origins), limits)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    # A second Ctrl-C cancels the running answers, and uvicorn would print a traceback for each.
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.force_exit)
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # or each full collection would stall all streams while it searches the plans
    for number in console.INTERRUPTS:
        # uvicorn raises the signal again once it has shut down, which would end the process with a failure.
        signal.signal(number, server.handle_exit)
    print(_greeting(served, url_of(listener), key is not None), flush=True)
    server.run([listener])


def _greeting(served: Mapping[str, Model], url: str, has_key: bool) -> str:
    lines = [f"Serving at {url}/v1"]
    lines += [f"  {name}: {task_of(name, model)} on {model.device}" for name, model in served.items()]
    route, body = _EXAMPLES[task_of(*next(iter(served.items())))]
    key = f' -H "Authorization: Bearer {console.variable(KEY_VARIABLE)}"' * has_key
    data = console.command_line(["-d", json.dumps(body)]) if body else "-F file=@talk.mp3"
    return "\n".join([*lines, f"Try: curl {url}/v1/{route}{key} {data}"])
