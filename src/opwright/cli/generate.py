"""Stream a language model's answer to a prompt, or chat with it."""

import argparse
import io
import json
import sys
from collections.abc import Callable
from itertools import chain
from typing import Any

from opwright import models
from opwright.cli.display import complain
from opwright.cli.model_options import add_model_options, load_model
from opwright.cli.prompt import input_is_redirected, piped_lines, read_prompt
from opwright.cli.terminal import noting_ctrl_c, typed_messages
from opwright.errors import ArgumentError, ModelError, require

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Enough for a whole answer, and yet an end to a small model that repeats itself.
_MAX_TOKENS = 2048
#: For --raw and --ignore-eos, where the text has no natural end.
_MAX_OPEN_ENDED_TOKENS = 128
_HELP = """\
/clear     start again
/help      show this
/exit      leave, as Ctrl-D does
Ctrl-C     stop an answer, or clear the line
Alt-Enter  begin a new line; pasted lines are one message too"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", help="without one, standard input is read, or at a terminal a chat begins")
    add("--file", metavar="PATH", help="read the prompt from a file, or - for standard input; it follows any prompt")
    add("--system", metavar="TEXT", help="a system message")
    add("--template-args", type=_json_object, metavar="JSON", help='for the chat template: {"enable_thinking": false}')
    add("--interactive", action="store_true", help="chat: each line of standard input is a further message")
    add(
        "--max-tokens",
        type=int,
        help=f"default: {_MAX_TOKENS}; {_MAX_OPEN_ENDED_TOKENS} with --raw or --ignore-eos; none in a chat",
    )
    add("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    add("--top-k", type=int, default=0, help="sample from the K likeliest tokens (default: all)")
    add("--top-p", type=float, default=1.0, help="sample from the likeliest tokens with this much probability")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--raw", action="store_true", help="continue the prompt, with no chat template")
    add("--ignore-eos", action="store_true", help="go on past the model's end of text")
    add_model_options(parser, models.LanguageModel, DEFAULT_MODEL)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f'{text!r:.80} is not a JSON object, such as {{"enable_thinking": false}}')
    return value


def run(args: argparse.Namespace) -> int:
    at_terminal = sys.stdin is not None and sys.stdin.isatty()
    chatting = args.interactive or (at_terminal and args.prompt is None and args.file is None)
    for flag, value in (("--system", args.system), ("--template-args", args.template_args)):
        require(not args.raw or value is None, f"{flag} needs the chat template, which --raw leaves out")
    require(not (chatting and (args.raw or args.ignore_eos)), "--raw and --ignore-eos need a prompt, and no chat")
    if args.prompt is None and args.file is None and not chatting:
        args.file = "-"
    prompt = _prompt(args.prompt, args.file)
    model = load_model(args, models.LanguageModel)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the terminal's encoding lacks
    options = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed", "template_args")}
    if chatting:
        _converse(model, args.system, prompt, at_terminal, options | {"max_tokens": args.max_tokens})
    else:
        _answer(model, prompt or "", args, options)
    return 0


def _prompt(words: str | None, path: str | None) -> str | None:
    """The words, a blank line and the file's text, or whichever of the two is given."""
    require(not words == path == "-", "the prompt and --file cannot both be standard input")
    texts = [read_prompt("-") if words == "-" else words, None if path is None else read_prompt(path)]
    return words if not any(texts) else "\n\n".join(filter(None, texts))


def _answer(model: models.LanguageModel, prompt: str, args: argparse.Namespace, options: dict[str, Any]) -> None:
    messages = [] if args.system is None else [{"role": "system", "content": args.system}]
    messages.append({"role": "user", "content": prompt})
    usual = _MAX_OPEN_ENDED_TOKENS if args.raw or args.ignore_eos else _MAX_TOKENS
    most = usual if args.max_tokens is None else args.max_tokens
    answer = model.generate(
        prompt if args.raw else messages, most, chat=not args.raw, ignore_eos=args.ignore_eos, **options
    )
    if "-" not in (args.prompt, args.file) and input_is_redirected():
        print("opwright: standard input is not read; add --file - to put it after the prompt", file=sys.stderr)
    _show(model, answer, open_ended=args.ignore_eos)


def _show(
    model: models.LanguageModel, answer: models.Generation, stopped: Callable[[], bool] = bool, open_ended: bool = False
) -> None:
    for text in answer:
        print(text, end="", flush=True)
        if stopped():
            break
    print(flush=True)
    if answer.finish_reason == "length":
        count = len(answer.tokens)
        if answer.prompt_tokens + count == model.context_length:
            print(
                f"opwright: the answer was cut: the context of {model.context_length} tokens is full", file=sys.stderr
            )
        elif not open_ended:
            print(f"opwright: the answer was cut at {count} tokens; raise --max-tokens for more", file=sys.stderr)
    print(f"{model.device} ({model.device.description}): {_counts(model, answer)}", file=sys.stderr)


def _counts(model: models.LanguageModel, answer: models.Generation) -> str:
    cached = f" ({answer.cached_tokens} cached)" if answer.cached_tokens else ""
    report = f"{answer.prompt_tokens} prompt tokens{cached}, {len(answer.tokens)} new"
    if answer.decoded_tokens:
        rate = answer.decoded_tokens / answer.decode_seconds
        report += f", {rate:.1f} tokens/s, {rate * model.bytes_per_token / 1e9:.1f} GB/s"
    return report


def _converse(
    model: models.LanguageModel, system: str | None, first: str | None, at_terminal: bool, options: dict[str, Any]
) -> None:
    model.chat(system).send("Hello", **options)  # so that a bad flag or template is refused before anything is typed
    chat = model.chat(system)
    opening = len(chat.messages)
    if at_terminal:
        print("Ctrl-C stops an answer, Ctrl-D leaves, and /help lists the rest.", file=sys.stderr)
    for message in chain([] if first is None else [first], typed_messages() if at_terminal else piped_lines()):
        match message.strip():
            case "":
                pass
            case "/exit":
                return
            case "/help":
                print(_HELP, file=sys.stderr)
            case "/clear":
                del chat.messages[opening:]
            case _ if at_terminal:
                _reply_at_terminal(model, chat, message, options)
            case _:
                _show(model, chat.send(message, **options))


def _reply_at_terminal(model: models.LanguageModel, chat: models.Chat, message: str, options: dict[str, Any]) -> None:
    """Neither Ctrl-C nor a refused message ends the chat."""
    with noting_ctrl_c() as stopped:
        try:
            answer = chat.send(message, **options)
        except (ArgumentError, ModelError) as error:
            if not stopped():  # Ctrl-C also ends the process that renders the template
                complain(error)
        else:
            _show(model, answer, stopped)
