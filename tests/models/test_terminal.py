"""The chat of `opwright generate`, typed into a pseudo-terminal."""

import os
import select
import subprocess
import sys

import pytest
from tiny import write_model

pytestmark = pytest.mark.skipif(not hasattr(os, "openpty"), reason="there are no pseudo-terminals here")
#: Runs the command with the terminal as its own, so that Ctrl-C is a signal, and logs each conversation that is sent.
PROGRAM = """
import fcntl, os, signal, sys, termios
os.setsid()
fcntl.ioctl(0, termios.TIOCSCTTY)
signal.signal(signal.SIGINT, signal.default_int_handler)
from opwright import cli, models
send = models.Chat.send
def logged(chat, text, **options):
    print("SENT", len(chat.messages), ascii(text), "END", flush=True)
    return send(chat, text, **options)
models.Chat.send = logged
sys.exit(cli.main())
"""
#: The line editor turns bracketed paste on as it begins to read.
PROMPT = "\x1b[?2004h"


def test_pasting_ctrl_c_and_commands(tmp_path):
    keyboard, terminal = os.openpty()
    command = [sys.executable, "-c", PROGRAM, "generate", "--model", write_model(tmp_path), "--max-tokens", "2"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)

    def press(keys):
        """What appears until the next prompt."""
        os.write(keyboard, keys.encode())
        shown = b""
        while PROMPT.encode() not in shown:
            assert select.select([keyboard], [], [], 120)[0], shown
            shown += os.read(keyboard, 1 << 16)
        return shown.decode(errors="replace")

    with subprocess.Popen([*command, "--device", "cpu"], env=os.environ | {"TERM": "xterm"}, **streams) as process:
        try:
            assert "/help" in press("")
            assert r"SENT 0 'one\ntwo\nthree' END" in press("\x1b[200~one\rtwo\rthree\x1b[201~\r")
            assert r"SENT 2 'not\n\nbracketed' END" in press("not\r\rbracketed\r")
            assert "SENT" not in press("never mind\x03")
            shown = press("/help\r")
            assert "/clear" in shown and "SENT" not in shown
            assert r"SENT 4 'a\nb' END" in press("a\x1b\rb\r")
            press("/clear\r")
            assert "SENT 0 '/usr is a folder' END" in press("/usr is a folder\r")
            os.write(keyboard, b"\x04")
            assert process.wait(120) == 0
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
