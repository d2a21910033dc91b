"""The sandbox in which a chat template runs."""

import subprocess
import sys
import time

import pytest

from opwright.errors import ModelError
from opwright.models.tokenizers.templates import render

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a memory limit")


def render_chat(template, variables):
    return render(template, [variables])[0]


def test_what_templates_rely_on():
    template = "{% for x in xs %}\n  {{ x | tojson }}\n  {% break %}\n{% endfor %}{{ strftime_now('%Y') | length }}"
    assert render_chat(template, {"xs": [{"b": "<é>", "a": 1}, 2]}) == '  {"b": "<é>", "a": 1}\n4'


def test_a_date_may_have_unpadded_numbers():
    days = [time.localtime().tm_mday]
    text = render_chat("{{ strftime_now('%-d %%-d') }}", {})
    assert text in [f"{day} %-d" for day in (*days, time.localtime().tm_mday)]


def test_marks_for_training_change_no_text():
    assert render_chat("a {%- generation %}{{ text }}{% endgeneration -%} c", {"text": "b"}) == "abc"


def test_a_child_is_used_again_and_keeps_nothing(monkeypatch):
    template = "{% set seen = namespace(text=text) %}{{ seen.text }}{{ other }}"
    assert render_chat(template, {"text": "a", "other": "b"}) == "ab"
    monkeypatch.delattr(subprocess, "Popen")
    assert render_chat(template, {"text": "c"}) == "c"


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


def test_a_template_sees_through_stand_ins():
    expressions = [
        *("s.split('<a>')", "s.rsplit('<a>', 1)", "s.split(sep='>')", "s.split()", "s.partition('<a>')"),
        *("s.rpartition('<')", "s.strip('<a>')", "s.lstrip('<')", "s.rstrip('>')", "s.removeprefix('<a')"),
        *("s.removesuffix('a>')", "s.replace('<a>', '-', 2)", "s | replace('<a>', '-')", "s.replace('', '-')"),
        *("s.startswith(('x', '<a>'))", "s.endswith('<a>')", "s.find('>')", "s.count('<a>')", "s | upper"),
        *("'<a>' in s", "s[:3] == '<a>'", "s in [s]", "s in {s: 1}", "s in {s: 1}.keys()", "[s]"),
        *("s | tojson", "s | tojson(ensure_ascii=True)"),
    ]
    template = "".join(f"{{% for _ in [0] %}}{{{{ {expression} }}}}|{{% endfor %}}" for expression in expressions)
    text = '<a> "é" <<a>< b<a><a>'
    masked = text.replace("<", "\U00020000").replace(">", "\U00020001")
    expected, found = render(template, [{"s": text}, {"s": masked}], {"\U00020000": "<", "\U00020001": ">"})
    assert expected.startswith(f"{text.split('<a>')}|{text.rsplit('<a>', 1)}|{text.split('>')}|{text.split()}|")
    assert "<" not in found and found.replace("\U00020000", "<").replace("\U00020001", ">") == expected
