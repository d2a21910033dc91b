"""Stream a language model's answer to a prompt, or chat with it."""

import argparse
import io
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

from opwright import models
from opwright.cli.display import complain
from opwright.cli.model_options import add_model_options, load_model
from opwright.cli.prompt import piped_lines, read_prompt, typed_lines
from opwright.errors import ArgumentError, require

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", help="without one, standard input is read, or at a terminal a chat begins")
    add("--file", metavar="PATH", help="read the prompt from a file")
    add("--system", metavar="TEXT", help="a system message")
    add("--interactive", action="store_true", help="chat: each line of standard input is a further message")
    add("--max-tokens", type=int, help=f"default: {_MAX_TOKENS}, and no limit in a chat")
    add("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    add("--top-k", type=int, default=0, help="sample from the K likeliest tokens (default: all)")
    add("--top-p", type=float, default=1.0, help="sample from the likeliest tokens with this much probability")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--raw", action="store_true", help="continue the prompt, with no chat template")
    add("--ignore-eos", action="store_true", help="go on past the model's end of text")
    add_model_options(parser, models.LanguageModel, DEFAULT_MODEL)


def run(args: argparse.Namespace) -> int:
    at_terminal = sys.stdin is not None and sys.stdin.isatty()
    given = args.prompt is not None or args.file is not None
    chatting = args.interactive or (at_terminal and not given)
    require(args.prompt is None or args.file is None, "give a prompt or --file, not both")
    require(not (args.raw and args.system is not None), "--system needs the chat template, which --raw leaves out")
    require(not (chatting and (args.raw or args.ignore_eos)), "--raw and --ignore-eos need a prompt, and no chat")
    prompt = args.prompt
    if prompt == "-" or args.file is not None or not (given or chatting):
        prompt = read_prompt("-" if args.file is None else args.file)
    model = load_model(args, models.LanguageModel)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the terminal's encoding lacks
    options = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p, "seed": args.seed}
    if chatting:
        _converse(model, args.system, prompt, at_terminal, options | {"max_tokens": args.max_tokens})
        return 0
    if args.system is not None:
        prompt = [{"role": "system", "content": args.system}, {"role": "user", "content": prompt}]
    most = _MAX_TOKENS if args.max_tokens is None else args.max_tokens
    _show(model, model.generate(prompt, most, chat=not args.raw, ignore_eos=args.ignore_eos, **options))
    return 0


def _show(model: models.LanguageModel, answer: models.Generation, stopped: Callable[[], bool] = bool) -> None:
    for text in answer:
        print(text, end="", flush=True)
        if stopped():
            break
    print(flush=True)
    cached = f" ({answer.cached_tokens} cached)" if answer.cached_tokens else ""
    report = f"{answer.prompt_tokens} prompt tokens{cached}, {len(answer.tokens)} new"
    if answer.decoded_tokens:
        rate = answer.decoded_tokens / answer.decode_seconds
        report += f", {rate:.1f} tokens/s, {rate * model.bytes_per_token / 1e9:.1f} GB/s"
    print(f"{model.device} ({model.device.description}): {report}", file=sys.stderr)


def _converse(
    model: models.LanguageModel, system: str | None, first: str | None, at_terminal: bool, options: dict[str, Any]
) -> None:
    model.chat(system).send("Hello", **options)  # so that a bad flag or template is refused before anything is typed
    chat = model.chat(system)
    opening = len(chat.messages)
    if at_terminal:
        print("Ctrl-C stops an answer, /clear starts again, and Ctrl-D leaves.", file=sys.stderr)
    for line in chain([] if first is None else [first], typed_lines() if at_terminal else piped_lines()):
        if line.strip() == "/clear":
            del chat.messages[opening:]
        elif line.strip():
            try:
                answer = chat.send(line, **options)
            except ArgumentError as error:
                if not at_terminal:
                    raise
                complain(error)
                continue
            with _noting_ctrl_c() if at_terminal else nullcontext(bool) as stopped:
                _show(model, answer, stopped)


@contextmanager
def _noting_ctrl_c() -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C is only noted, which leaves the cache whole. A second has its usual effect."""
    usual = signal.getsignal(signal.SIGINT)

    def note(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, note)
    try:
        yield lambda: signal.getsignal(signal.SIGINT) is not note
    finally:
        signal.signal(signal.SIGINT, usual)
