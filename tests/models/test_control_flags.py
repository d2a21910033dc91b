"""The flags of `opwright generate` that control an answer."""

import io
import json
import re

import pytest
from test_generate_command import assert_one_line, words
from tiny import write_model

import opwright as ow
from opwright.cli import main

LAMP = [{"name": "lamp", "parameters": {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


def test_json_has_what_the_library_gives(folder, capsys):
    flags = "--token-ids --max-tokens 30 --temperature 2 --seed 1 --min-p 0.2 --repetition-penalty 1.5 --logprobs 2"
    flags += " --presence-penalty 1 --frequency-penalty 0.5 --logit-bias 5=9 --logit-bias 256=-inf"
    assert main(words(folder, *flags.split(), prompt="[1, 2, 3]")) == 0
    found = json.loads(capsys.readouterr().out)
    options = {"min_p": 0.2, "repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 0.5}
    model = ow.models.load(folder, "cpu", "auto")
    answer = model.generate([1, 2, 3], 30, 2, seed=1, logprobs=2, logit_bias={5: 9, 256: -1e9}, **options)
    assert (found["text"], found["tokens"], found["finish_reason"]) == ("".join(answer), answer.tokens, "length")
    assert [{top["token"]: top["logprob"] for top in entry["top"]} for entry in found["logprobs"]] == [
        entry.top for entry in answer.logprobs
    ]


def test_shapes_and_stops_are_given_in_place_or_in_files(folder, tmp_path, capsys):
    (tmp_path / "schema").write_text('{\r\n"const": "é"}\r\n', "utf-16")
    (tmp_path / "grammar").write_text('root ::= "a" "b"\r\n', "utf-8-sig")
    for flags, expected in [
        (["--json-schema", str(tmp_path / "schema")], '"é"'),
        (["--grammar", str(tmp_path / "grammar")], "ab"),
        (["--regex", r"a\nb", "--stop", "x", "--stop", r"\n"], "a"),
    ]:
        assert main(words(folder, *flags)) == 0
        assert capsys.readouterr().out == expected + "\n"


def test_in_a_chat_the_line_after_a_call_is_its_result(folder, capsys, monkeypatch):
    sent = []
    send = ow.models.Chat.send
    monkeypatch.setattr(ow.models.Chat, "send", lambda *args, **more: sent.append(args[1]) or send(*args, **more))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"It is on.\n")))
    flags = ["--interactive", "--tools", json.dumps(LAMP), "--tool-choice", "lamp", "--max-tokens", "99"]
    assert main(words(folder, *flags)) == 0
    call = json.loads(capsys.readouterr().out.split("\n")[0])
    assert re.fullmatch(r'\{"on": (true|false)\}', call["function"]["arguments"])
    assert sent[-1] == [{"role": "tool", "tool_call_id": call["id"], "content": "It is on."}]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--json-schema {", "--json-schema '{' is not JSON"),
        ("--json-schema missing.json", "cannot read the value of --json-schema from 'missing.json'"),
        ("--regex (", "cannot be enforced"),
        ("--logit-bias 5", "--logit-bias.*'5'"),
        ("--tool-choice required", "no tools"),
        ("--token-ids", "'hello', which is no token id"),
        ("--token-ids --system a", "--token-ids leaves out"),
    ],
)
def test_bad_flags(folder, capsys, flags, cause):
    assert_one_line(main(words(folder, *flags.split())), *capsys.readouterr(), cause)
