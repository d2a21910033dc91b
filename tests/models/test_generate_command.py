"""`opwright generate`, as a user meets it."""

import io
import json
import os
import re
import signal
import struct
import subprocess
import sys
from itertools import cycle
from math import prod

import pytest
from tiny import SETTINGS, prose, shapes, write_model

import opwright as ow
from opwright.cli import main


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path)


def words(model, *more, prompt="hello"):
    return ["generate", prompt, "--model", str(model), "--device", "cpu", *more]


def start(arguments, before="", stdin=None, **variables):
    code = f"{before}\nimport runpy\nrunpy.run_module('opwright', run_name='__main__')"
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code, *arguments], env=os.environ | variables, **pipes)


def assert_one_line(status, out, err, cause):
    assert (status, out) == (2, ""), err
    assert re.fullmatch(r"opwright: .*\n", err) and re.search(cause, err), err


def assert_process_refuses(process, cause):
    out, err = process.communicate()
    assert_one_line(process.returncode, out.decode(), err.decode(), cause)


@pytest.mark.parametrize(
    ("flags", "quantize", "options"),
    [
        ("", "q8_0", {}),
        ("--quantize none --raw", None, {"chat": False}),
        (
            "--quantize Q4_0 --temperature 2 --top-k 9 --top-p 0.8 --seed 3",
            "q4_0",
            {"temperature": 2.0, "top_k": 9, "top_p": 0.8, "seed": 3},
        ),
    ],
)
def test_it_prints_the_librarys_text_and_then_its_speed(folder, capsys, flags, quantize, options):
    assert main(words(folder, "--max-tokens", "40", "--ignore-eos", *flags.split())) == 0
    out, err = capsys.readouterr()
    assert (
        out == "".join(ow.models.load(folder, "cpu", quantize).generate("hello", 40, ignore_eos=True, **options)) + "\n"
    )
    assert re.fullmatch(r"cpu \(.*\): \d+ prompt tokens, 40 new, [\d.]+ tokens/s, [\d.]+ GB/s\n", err)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--device tpu", "'tpu'.*cpu"),
        ("--device cpu:7", "'cpu:7'"),
        ("--quantize q3", "q8_0.*'q3'"),
        ("--threads 0", "threads.*0"),
        ("--threads many", "--threads.*'many'"),
        ("--max-tokens -1", "max_tokens.*-1"),
        ("--temperature -1", "temperature.*-1"),
        ("--temperature nan", "temperature.*nan"),
        ("--top-k -2", "top_k.*-2"),
        ("--top-p 0", "top_p.*0"),
        ("--top-p 1.5", r"top_p.*1\.5"),
        ("--seed -1", "seed.*-1"),
        ("--colour", "--colour"),
    ],
)
def test_bad_flags(folder, capsys, flags, cause):
    assert_one_line(main(words(folder, *flags.split())), *capsys.readouterr(), cause)


@pytest.mark.parametrize("flags", ["--temperature 1e-300", "--temperature 1e300", f"--temperature 1 --top-k {2**70}"])
def test_extreme_flags_work(folder, capsys, flags):
    assert main(words(folder, "--max-tokens", "3", "--ignore-eos", *flags.split())) == 0
    assert "3 new" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [(prose(1300), "1300 tokens.*1200"), ("", "empty"), (os.fsdecode(b"caf\xe9"), "(?i)unicode|utf-8|surrogate")],
    ids=["too long", "empty", "not UTF-8"],
)
def test_bad_prompts(folder, capsys, prompt, cause):
    assert_one_line(main(words(folder, "--raw", prompt=prompt)), *capsys.readouterr(), cause)


CLEAN = "naïve\n中文 🌍"
TWINS = [
    CLEAN.encode(),
    f"{CLEAN}\n".encode(),
    *(
        f"\ufeff{CLEAN}\n".replace("\n", "\r\n").encode(name)
        for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")
    ),
]


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def unprompted(model, *more):
    return ["generate", "--model", str(model), "--device", "cpu", "--max-tokens", "6", *more]


def test_a_prompt_from_a_file_or_a_pipe_is_its_clean_twin(tmp_path, capsys, monkeypatch):
    (folder := tmp_path / "mon modèle").mkdir()
    file, prompts, generate = write_model(folder) / "ma requête.txt", [], ow.models.LanguageModel.generate
    monkeypatch.setattr(
        ow.models.LanguageModel, "generate", lambda *args, **more: prompts.append(args[1]) or generate(*args, **more)
    )
    assert main(unprompted(folder, "--raw", CLEAN)) == 0
    expected = capsys.readouterr().out
    for data, source in zip(TWINS * 2, cycle([["--file", str(file)], [], ["-"], ["--file", "-"], []])):
        file.write_bytes(data)
        pipe(monkeypatch, data)
        assert main(unprompted(folder, "--raw", *source)) == 0 and capsys.readouterr().out == expected
    assert prompts == [CLEAN] * 13


@pytest.mark.parametrize(
    ("data", "flags", "cause"),
    [
        (b"caf\xe9 au lait", "", "not UTF-8, at byte 3"),
        ("hello".encode("utf-16-le"), "", "without a BOM"),
        (b"\xef\xbb\xbf\r\n", "", "standard input is empty"),
        (b"y\n" * (9 << 20), "", "over the limit"),
        (b"", "--file absent.txt", "'absent.txt': No such file"),
        (b"", "--file .", "directory"),
        (b"x", "--file - -", "cannot both"),
        (b"", "hello --template-args [1]", "--template-args.*not a JSON object"),
        (b"", "hello --raw --template-args {}", "--template-args needs"),
        (b"", "--interactive --raw", "--raw"),
        (b"", "--interactive --top-p 7", "top_p"),
        (b"x" * 1300, "--interactive", "context of 1200"),
        (b"", "hello --raw --system s", "--system"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_and_pipes(folder, capsys, monkeypatch, data, flags, cause):
    pipe(monkeypatch, data)
    assert_one_line(main(unprompted(folder, *flags.split())), *capsys.readouterr(), cause)


def test_a_prompt_and_a_pipe_go_together(folder, capsys, monkeypatch):
    expected = "".join(ow.models.load(folder, "cpu", "auto").generate("Summarise\n\nMy notes", 6))
    pipe(monkeypatch, b"My notes\n")
    assert main(unprompted(folder, "Summarise", "--file", "-")) == 0
    out, err = capsys.readouterr()
    assert out == f"{expected}\n" and "not read" not in err


@pytest.mark.parametrize("data", [b"My notes", b""])
def test_a_pipe_that_is_not_asked_for_is_left_alone_with_a_notice(folder, capsys, monkeypatch, data):
    source, sink = os.pipe()
    with open(source) as stdin, open(sink, "wb", 0) as writer:  # it stays open, so a read would block
        writer.write(data)
        monkeypatch.setattr(sys, "stdin", stdin)
        assert main(unprompted(folder, "Summarise")) == 0
        writer.close()
        assert stdin.read() == data.decode()
    assert re.match(r"opwright: standard input is not read; add --file - .*\n", capsys.readouterr().err)
    with open(os.devnull) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert main(unprompted(folder, "Summarise")) == 0 and "not read" not in capsys.readouterr().err


def test_the_readmes_first_command_finishes(capsys):
    assert main(["generate", "Why is the sky blue?", "--device", "cpu"]) == 0
    out, err = capsys.readouterr()
    assert out.endswith(".\n") and "cut" not in err and int(re.search(r"(\d+) new", err)[1]) > 128


@pytest.mark.parametrize(
    ("prompt", "cause"), [("hello", "cut at 6 tokens; raise --max-tokens"), (prose(1180), "context of 1200 .* full")]
)
def test_a_cut_answer_says_why(folder, capsys, prompt, cause):
    assert main(unprompted(folder, prompt)) == 0
    assert re.fullmatch(f"opwright: the answer was .*{cause}.*\ncpu .*\n", capsys.readouterr().err)


@pytest.mark.parametrize("flags", [[], ["--interactive"]])
def test_template_arguments(folder, capsys, monkeypatch, flags):
    (folder / "chat_template.jinja").write_text("{{ 'x' * length }}")
    pipe(monkeypatch, b"")
    assert main(unprompted(folder, "hello", "--template-args", '{"length": 77}', *flags)) == 0
    assert ": 77 prompt tokens" in capsys.readouterr().err


def test_a_chat_through_a_pipe(folder, capsys, monkeypatch):
    chat = ow.models.load(folder, "cpu", "auto").chat("Be brief")
    first, second = ("".join(chat.send(text, 6)) for text in ("one", "two"))
    pipe(monkeypatch, b"\xef\xbb\xbftwo\r\n\r\n/clear\none")
    assert main(unprompted(folder, "one", "--interactive", "--system", "Be brief")) == 0
    out, err = capsys.readouterr()
    assert out == f"{first}\n{second}\n{first}\n" and err.count("cached") == 2
    assert main(unprompted(folder, "one", "--system", "Be brief")) == 0 and capsys.readouterr().out == f"{first}\n"


def test_a_chat_at_a_terminal_outlasts_ctrl_c_and_a_refused_message(tmp_path):
    write_model(tmp_path, max_position_embeddings=10**6, eos_token_id=[])
    template = "{{ messages[-1].content * (10**6 if messages[-1].content == 'x' else 1) }}"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))  # and no end token
    keyboard, terminal = os.openpty()
    usual = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with start(unprompted(tmp_path)[:-2], usual, terminal) as process:
        try:
            os.write(keyboard, b"x\nhello\n\x04")
            assert len(process.stdout.read(20)) == 20
            process.send_signal(signal.SIGINT)
            err = process.communicate(timeout=120)[1].decode()
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert process.returncode == 0 and re.fullmatch(r"Ctrl-C.*\nopwright: .*do not fit.*\ncpu .* new.*\n", err), err


def configured(**changes):
    return lambda data: json.dumps(SETTINGS | changes).encode()


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", None, "safetensors"),
        ("model.safetensors", lambda data: data[:-100], "model.safetensors"),
        ("model.safetensors", lambda data: data[::-1], "model.safetensors"),
        ("config.json", None, "config.json"),
        ("config.json", lambda data: data[:20], "config.json"),
        ("config.json", configured(hidden_size=128), "shape"),
        ("config.json", configured(num_hidden_layers=3), "layers.2"),
        ("config.json", configured(model_type="mamba"), "'mamba'"),
        ("tokenizer.json", None, "tokenizer.json"),
        ("tokenizer.json", lambda data: data[:200], "tokenizer.json"),
        ("tokenizer_config.json", lambda data: data.replace(b"endfor", b"end"), "template"),
    ],
)
def test_a_damaged_folder(folder, capsys, file, damage, cause):
    path = folder / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert_one_line(main(words(folder)), *capsys.readouterr(), cause)


@pytest.mark.parametrize("content", [None, b"", b"<html>", b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60)])
def test_a_missing_or_damaged_gguf_file(tmp_path, capsys, content):
    path = tmp_path / "model.gguf"
    if content is not None:
        path.write_bytes(content)
    assert_one_line(main(words(path)), *capsys.readouterr(), "model.gguf")


def test_a_hub_model_that_cannot_be_fetched(tmp_path):
    assert_process_refuses(start(words("owner/absent"), HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path)), "owner/absent")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a memory limit")
def test_memory_that_runs_out(folder):
    settings, header, size = SETTINGS | {"vocab_size": 1 << 24}, {}, 0
    for name, shape in shapes(settings).items():
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [size, size := size + 4 * prod(shape)]}
    (folder / "config.json").write_text(json.dumps(settings))
    with (folder / "model.safetensors").open("wb") as file:  # a sparse file: its 8 GiB take no room on the disk
        text = json.dumps(header).encode().ljust(8184)
        file.truncate(file.write(struct.pack("<Q", len(text)) + text) + size)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))"
    assert_process_refuses(start(words(folder), limit, OPENBLAS_NUM_THREADS="1"), "bytes")


def test_text_that_the_terminal_cannot_show(folder):
    process = start(words(folder, "--ignore-eos"), PYTHONIOENCODING="ascii")
    out, err = process.communicate()
    assert process.returncode == 0 and b"?" in out, err


@pytest.fixture
def streaming(tmp_path):
    """A run that has begun to print, and that would go on for hours."""
    endless = words(write_model(tmp_path, max_position_embeddings=10**6), "--max-tokens", "999999", "--ignore-eos")
    # A test run in the background inherits an ignored SIGINT.
    with start(endless, "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)") as process:
        try:
            assert process.stdout.read(1)
            yield process
        finally:
            process.kill()


def test_ctrl_c_stops_it_without_a_traceback(streaming):
    streaming.send_signal(signal.SIGINT)
    assert streaming.communicate(timeout=120)[1] == b"" and streaming.returncode == -signal.SIGINT


def test_a_closed_pipe_stops_it_without_a_traceback(streaming):
    streaming.stdout.close()
    assert streaming.wait(timeout=120) == 128 + signal.SIGPIPE and streaming.stderr.read() == b""
