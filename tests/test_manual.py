"""The examples in the manual run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from opwright.ops.definition import OPERATORS

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/compiling.md",
        "docs/adding-an-operator.md",
        "docs/quantisation.md",
        "docs/encoders.md",
        pytest.param("docs/batching.md", id="docs/batching.md with smollm2"),
        "docs/onnx.md",
        "docs/pytorch.md",
        pytest.param("docs/controls.md", marks=pytest.mark.slow),
    ],
)
def test_the_examples_run(page, monkeypatch):
    if "pytorch" in page:
        pytest.importorskip("torch")
    monkeypatch.setenv("OPWRIGHT_DEVICE", "cpu")
    blocks, known = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), set(OPERATORS)
    assert blocks
    try:
        exec(compile("\n".join(blocks), page, "exec"), {"__name__": "manual"})
    finally:
        for name in set(OPERATORS) - known:
            del OPERATORS[name]


def test_every_link_has_a_file():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([^:)#]+)[)#]", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
