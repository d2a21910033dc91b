"""The keyboard in a chat: editing a message, pasting, and Ctrl-C."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


def typed_messages() -> Iterator[str]:
    """Until Ctrl-D. Ctrl-C drops what has been typed of a message."""
    screen = next((stream for stream in (sys.stdout, sys.stderr) if stream.isatty()), None)
    read = _line_editor(screen) if screen else partial(input, "> ")
    while True:
        try:
            with _on_ctrl_c(signal.default_int_handler):
                message = read()
        except KeyboardInterrupt:
            continue
        except UnicodeDecodeError as error:
            print(f"opwright: that line is not {error.encoding}", file=sys.stderr)
        except EOFError:
            return
        else:
            yield message


def _line_editor(screen: Any) -> Callable[[], str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.keys import Keys
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("enter")
    def send_unless_pasting(event: KeyPressEvent) -> None:
        # Most terminals bracket a paste, and the library handles that. With the rest, more text is already waiting.
        waiting = [press.key for press in event.key_processor.input_queue]
        if any(not isinstance(key, Keys) for key in waiting):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    os.environ.setdefault(
        "PROMPT_TOOLKIT_NO_CPR", "1"
    )  # only menus need the cursor's row, and some terminals never say
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=create_output(screen))
    return session.prompt


@contextmanager
def noting_ctrl_c() -> Iterator[Callable[[], bool]]:
    """Gives a function that tells if Ctrl-C was pressed. A second press has its usual effect."""
    usual = signal.getsignal(signal.SIGINT)

    def note(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, usual)

    with _on_ctrl_c(note):
        yield lambda: signal.getsignal(signal.SIGINT) is not note


@contextmanager
def _on_ctrl_c(handler: Any) -> Iterator[None]:
    usual = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
