"""`opwright serve`: its flags, its greeting and its end."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import wraps

import pytest
from serving import ENDLESS, client_of, fetch, pending

from opwright.cli import main, serve
from opwright.models import TextEncoder
from opwright.server import loading
from opwright.server.running import listen

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions


@pytest.fixture
def started(monkeypatch, chat_folder):
    """Runs the command up to where it would serve, and gives its models, its key and its limits."""

    def start(*words):
        found = []
        monkeypatch.delenv(serve.KEY_VARIABLE, raising=False)
        monkeypatch.setattr(serve, "_serve", lambda models, _, key, limits, __: found.extend([models, key, limits]))
        flags = ["--model", str(chat_folder), "--device", "cpu", "--port", "0", "--no-warm-up"]
        assert main(["serve", *flags, *words]) == 0
        return found

    return start


@contextmanager
def running(folder, *words):
    """The command's process, which has the key "secret", and its address."""
    flags = ["--model", folder, "--device", "cpu", "--port", "0", "--max-streams", "1", *words]
    command = [sys.executable, "-m", "opwright", "serve", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {serve.KEY_VARIABLE: "secret"}, **pipes) as process:
        try:
            yield process, re.fullmatch(r"Serving at (http://127\.0\.0\.1:\d+)/v1\n", process.stdout.readline())[1]
        finally:
            process.kill()


def test_it_serves_and_sigterm_lets_an_answer_finish(chat_folder):
    with running(chat_folder, "--context", "2000") as (process, url), client_of(url, "secret") as client:
        assert fetch(url, "/v1/models").status == 401
        options = {"max_tokens": -1, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        chunks = client.completions.create(model="", prompt="a", n=2, stream=True, **options)
        next(chunks)
        process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].usage.completion_tokens == 2 * 1999
        assert process.wait(60) == 0
        greeting, log = process.stdout.read(), process.stderr.read()
    assert f"curl {url}/v1/chat/completions" in greeting
    assert "/v1/completions 200" in log and "secret" not in greeting + log


def test_ctrl_c_again_ends_it_without_a_traceback(chat_folder):
    request = "/v1/completions", ENDLESS | {"stream": True}, {"authorization": "Bearer secret"}
    with running(chat_folder, "--no-warm-up") as (process, url), pending(url, *request) as connection:
        assert connection.getresponse().readline().startswith(b"data: ")
        for _ in range(2):
            process.send_signal(signal.SIGINT)
            time.sleep(0.5)  # or the two signals could merge
        log = process.communicate(timeout=60)[1]
    assert "/v1/completions 499" in log and "Traceback" not in log


def test_the_flags_reach_the_model_and_the_limits(started, chat_folder, monkeypatch):
    given = {}
    load = loading.load
    spy = wraps(load)(lambda *names, **options: given.update(options) or load(*names, **options))
    monkeypatch.setattr(loading, "load", spy)
    flags = "--max-streams 3 --cache-tokens 512 --cache-dtype float16 --no-prefix-cache --speculate --context 100"
    models, key, limits = started(*flags.split(), "--draft", str(chat_folder), "--max-queue", "7", "--alias", "a")
    expected = {"max_streams": 3, "cache_tokens": 512, "cache_dtype": "float16", "prefix_cache": False}
    assert given.items() >= (expected | {"speculate": True, "draft": str(chat_folder)}).items()
    assert (models["a"].context_length, models["a"].status().max_streams, key, limits.queue) == (100, 3, None, 7)


def test_a_language_models_flags_leave_an_encoder_alone(started):
    models, _, _ = started("--model", "sentence-transformers/all-MiniLM-L6-v2", "--max-streams", "2", "--speculate")
    assert isinstance(models["sentence-transformers/all-MiniLM-L6-v2"], TextEncoder)


def test_it_warns_only_when_it_is_open_without_a_key(started, capsys, monkeypatch):
    started()
    assert "warning" not in capsys.readouterr().err
    monkeypatch.setattr(serve, "is_loopback", lambda _: False)  # so that no test listens beyond loopback
    started("--api-key", "secret")
    assert "warning" not in capsys.readouterr().err
    started()
    assert "warning: anyone who can reach" in capsys.readouterr().err


def test_bad_flags_get_one_line_before_any_model_is_loaded(capsys):
    with listen("127.0.0.1", 0) as taken:
        cases = {
            "cannot listen": ["--port", str(taken.getsockname()[1])],
            "the port": ["--port", "70000"],
            "API key": ["--api-key", ""],
            "--alias": ["--alias", "a", "--alias", "b"],
            "the limit queue": ["--max-queue", "-1"],
        }
        for words, flags in cases.items():
            assert main(["serve", *flags]) == 2
            (line,) = capsys.readouterr().err.splitlines()
            assert words in line
