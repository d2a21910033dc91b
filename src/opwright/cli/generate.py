"""Stream a language model's answer to a prompt, or chat with it."""

import argparse
import io
import json
import sys
from collections.abc import Callable
from itertools import chain
from typing import Any

from opwright import models
from opwright.cli.answers import Printer
from opwright.cli.control_options import add_control_options, control_options
from opwright.cli.display import complain
from opwright.cli.model_options import add_model_options, load_model
from opwright.cli.prompt import input_is_redirected, piped_lines, read_prompt
from opwright.cli.terminal import noting_ctrl_c, typed_messages
from opwright.errors import ArgumentError, ModelError, require
from opwright.models.llm.vision.pictures import picture_of
from opwright.system.console import STDIN

Part = dict[str, Any]
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Enough for a whole answer, and yet an end to a small model that repeats itself.
_MAX_TOKENS = 2048
#: For --raw and --ignore-eos, where the text has no natural end.
_MAX_OPEN_ENDED_TOKENS = 128
_HELP = """\
/clear     start again
/image F   add the image file F to the next message
/help      show this
/exit      leave, as Ctrl-D does
Ctrl-C     stop an answer, or clear the line
Alt-Enter  begin a new line; pasted lines are one message too"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", help="without one, standard input is read, or at a terminal a chat begins")
    add("--file", metavar="PATH", help="read the prompt from a file, or - for standard input; it follows any prompt")
    add(
        "--image",
        action="append",
        default=[],
        metavar="PATH",
        help="an image, which goes before the prompt; repeat it for several",
    )
    add("--image-detail", choices=("auto", "low"), default="auto", help="low spends less time and fewer tokens on each")
    add("--system", metavar="TEXT", help="a system message")
    add("--template-args", type=_json_object, metavar="JSON", help='for the chat template: {"enable_thinking": false}')
    add("--interactive", action="store_true", help="chat: each line of standard input is a further message")
    add(
        "--max-tokens",
        type=int,
        help=f"default: {_MAX_TOKENS}; {_MAX_OPEN_ENDED_TOKENS} with --raw or --ignore-eos; none in a chat",
    )
    add("--raw", action="store_true", help="continue the prompt, with no chat template")
    add("--ignore-eos", action="store_true", help="go on past the model's end of text")
    add("--token-ids", action="store_true", help="the prompt is token ids, and gets no chat template")
    add("--json", action="store_true", help="print each answer whole, as one line of JSON")
    add_control_options(parser)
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
    raw = "--token-ids" if args.token_ids else "--raw" if args.raw else None
    for flag, value in (
        ("--system", args.system),
        ("--template-args", args.template_args),
        ("--image", args.image or None),
    ):
        require(not raw or value is None, f"{flag} needs the chat template, which {raw} leaves out")
    require(not (chatting and args.token_ids), "--token-ids needs a prompt, and no chat")
    require(not (chatting and (args.raw or args.ignore_eos)), "--raw and --ignore-eos need a prompt, and no chat")
    options = control_options(args) | {"template_args": args.template_args}
    if args.prompt is None and args.file is None and not chatting:
        args.file = "-"
    require(
        "-" not in args.image or not (chatting or "-" in (args.prompt, args.file)),
        "--image - takes standard input, so the prompt must be an argument",
    )
    prompt = _prompt(args.prompt, args.file)
    images = [_image(STDIN if path == "-" else path, args.image_detail) for path in args.image]
    model = load_model(args, models.LanguageModel)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say what the terminal's encoding lacks
    printer = Printer(model, as_json=args.json or args.logprobs is not None)
    if chatting:
        _converse(
            model,
            printer,
            args.system,
            prompt,
            images,
            args.image_detail,
            at_terminal,
            options | {"max_tokens": args.max_tokens},
        )
    else:
        printer.show(_answer(model, prompt or "", images, args, options), open_ended=args.ignore_eos)
    return 0


def _prompt(words: str | None, path: str | None) -> str | None:
    """The words, a blank line and the file's text, or whichever of the two is given."""
    require(not words == path == "-", "the prompt and --file cannot both be standard input")
    texts = [read_prompt("-") if words == "-" else words, None if path is None else read_prompt(path)]
    return words if not any(texts) else "\n\n".join(filter(None, texts))


def _image(path: str, detail: str) -> Part:
    """The file is read at once, so that a wrong name is refused before the model loads."""
    return {"type": "image", "image": picture_of({"image": path, "detail": detail}, "the image", local_files=True)}


def _content(images: list[Part], text: str) -> str | list[Part]:
    return [*images, {"type": "text", "text": text}] if images else text


def _answer(
    model: models.LanguageModel, prompt: str, images: list[Part], args: argparse.Namespace, options: dict[str, Any]
) -> models.Generation:
    messages: list[dict[str, Any]] = [] if args.system is None else [{"role": "system", "content": args.system}]
    messages.append({"role": "user", "content": _content(images, prompt)})
    usual = _MAX_OPEN_ENDED_TOKENS if args.raw or args.token_ids or args.ignore_eos else _MAX_TOKENS
    most = usual if args.max_tokens is None else args.max_tokens
    given = _token_ids(prompt) if args.token_ids else prompt if args.raw else messages
    answer = model.generate(given, most, chat=not args.raw, ignore_eos=args.ignore_eos, **options)
    if "-" not in (args.prompt, args.file, *args.image) and input_is_redirected():
        print("opwright: standard input is not read; add --file - to put it after the prompt", file=sys.stderr)
    return answer


def _token_ids(prompt: str) -> list[int]:
    words = prompt.strip().strip("[]").replace(",", " ").split()
    for word in words:
        require(word.isdecimal() and len(word) < 20, f"--token-ids: the prompt has {word!r:.40}, which is no token id")
    return list(map(int, words))


def _converse(
    model: models.LanguageModel,
    printer: Printer,
    system: str | None,
    first: str | None,
    images: list[Part],
    detail: str,
    at_terminal: bool,
    options: dict[str, Any],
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
                images = []
            case line if line.partition(" ")[0] == "/image":
                images += _typed_image(line.removeprefix("/image"), detail, at_terminal)
            case _:
                (_reply_at_terminal if at_terminal else _reply)(printer, chat, _content(images, message), options)
                images = []


def _typed_image(path: str, detail: str, at_terminal: bool) -> list[Part]:
    """A terminal quotes a file that is dropped on it, or escapes its spaces. A wrong name does not end a chat there."""
    try:
        require(path.strip(), "/image needs the path of an image file")
        return [_image(path.strip().strip("'\"").replace("\\ ", " "), detail)]
    except ArgumentError as error:
        if not at_terminal:
            raise
        complain(error)
        return []


def _reply_at_terminal(printer: Printer, chat: models.Chat, message: str | list[Part], options: dict[str, Any]) -> None:
    """Neither Ctrl-C nor a refused message ends the chat."""
    with noting_ctrl_c() as stopped:
        try:
            _reply(printer, chat, message, options, stopped)
        except (ArgumentError, ModelError) as error:
            if not stopped():  # Ctrl-C also ends the process that renders the template
                complain(error)


def _reply(
    printer: Printer,
    chat: models.Chat,
    message: str | list[Part],
    options: dict[str, Any],
    stopped: Callable[[], bool] = bool,
) -> None:
    """After an answer with tool calls, a message is the result of the next one. The model goes on after the last."""
    waiting = _unanswered_calls(chat.messages)
    result = {"role": "tool", "tool_call_id": waiting[0], "content": message} if waiting else {}
    if len(waiting) > 1:
        chat.messages.append(result)
    elif waiting:
        unforced: dict[str, Any] = options | {"tool_choice": "auto"}  # or the model could never use the results
        printer.show(chat.send([result], **unforced), stopped)
    else:
        printer.show(chat.send(message, **options), stopped)


def _unanswered_calls(messages: list[dict[str, Any]]) -> list[str]:
    answered = {message.get("tool_call_id") for message in messages}
    return [call["id"] for message in messages for call in message.get("tool_calls", ()) if call["id"] not in answered]
