import dataclasses
import sys

import pytest

from opwright.errors import ModelError
from opwright.models.tokenizers.chat import render_chat

QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why {{ é }}?"}]
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a memory limit")


def test_smollm2_template(smol):
    assert smol.tokenizer.chat_text(QUESTION) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhy {{ é }}?<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("template", ["{{ bos_token }}Hello", "Hello"])
def test_a_chat_has_one_bos(smol, template):
    tokenizer = dataclasses.replace(smol.tokenizer, adds_bos=True, chat_template=template)
    assert tokenizer.encode_chat(QUESTION) == [1, *smol.tokenizer.encode("Hello")]


def test_no_template(smol):
    with pytest.raises(ModelError, match="no chat template"):
        dataclasses.replace(smol.tokenizer, chat_template=None).encode_chat(QUESTION)


def test_what_templates_rely_on():
    template = "{% for x in xs %}\n  {{ x | tojson }}\n  {% break %}\n{% endfor %}{{ strftime_now('%Y') | length }}"
    assert render_chat(template, {"xs": [{"b": "<é>", "a": 1}, 2]}) == '  {"b": "<é>", "a": 1}\n4'


def test_marks_for_training_change_no_text():
    assert render_chat("a {%- generation %}{{ text }}{% endgeneration -%} c", {"text": "b"}) == "abc"


def test_a_long_conversation_fits():
    assert render_chat("{{ text }}", {"text": "x" * 5_000_000}) == "x" * 5_000_000


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for i in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "output is over the limit"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", r"\d s"),
        ("{{ 9 ** (9 ** 9) }}", r"\d s"),
        pytest.param("{{ 'x'.ljust(10 ** 9) | length }}", "memory", marks=ON_LINUX),
    ],
)
def test_bad_templates_are_stopped(template, message):
    with pytest.raises(ModelError, match=message):
        render_chat(template, {})
