"""Records, and the pages that `opwright support` writes."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest

import opwright as ow
from opwright.check import records, selection, support
from opwright.check.fingerprint import fingerprint
from opwright.check.support import definitions, ggml_rows
from opwright.cli import main
from opwright.ops.definition import OPERATORS

ROOT = Path(__file__).parents[2]
SOURCE = '''
import opwright as ow

SCALE = 2

def helper(x):
    return x * SCALE

@ow.op(reference=lambda x: x + x, accuracy=ow.ulps(1), cases=[ow.case(ow.data(3, within=(0, 5)))])
def mine(x):
    """Twice."""
    return helper(x)

@ow.op(reference=abs, accuracy=ow.EXACT, cases=[])
def other(x):
    return x - 1
'''


def test_the_committed_pages_agree_with_the_records_and_definitions(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    assert main(["support", "--check"]) == 0, capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("return helper(x)", "return helper(-x)", True),
        ("x * SCALE", "x + SCALE", True),
        ("SCALE = 2", "SCALE = 3", True),
        ("x + x", "x * x", True),
        ("ulps(1)", "ulps(2)", True),
        ("data(3", "data(4", True),
        ("(0, 5)", "(0, 6)", True),
        ("Twice.", "Doubled.", False),
        ("def helper(x):", "\n\n# A comment.\ndef helper(x: float) -> float:", False),
        ("x - 1", "x - 2", False),
    ],
)
def test_only_an_operators_own_definition_changes_its_fingerprint(tmp_path, monkeypatch, old, new, stale):
    monkeypatch.setattr("opwright.ops.definition.OPERATORS", {})
    prints = []
    for source in (SOURCE, SOURCE.replace(old, new)):
        (tmp_path / "mine.py").write_text(source)
        prints.append(fingerprint(runpy.run_path(str(tmp_path / "mine.py"))["mine"]))
    assert (prints[0] != prints[1]) == stale


@pytest.mark.parametrize(
    ("part", "value", "operators"),
    [
        ("kernels.tuning.SCAN_COLUMN_BLOCK", 32, {"cumsum"}),
        ("kernels.reduce.scan_blocked._scan_lanes", abs, {"cumsum"}),
        ("kernels.conv.direct.result", abs, {"conv2d"}),
        ("kernels.conv.window.Planes.unrolled_taps", abs, {"conv2d"}),
        ("kernels.tuning.WINDOW_UNROLLED_TAPS", 4, {"conv2d"}),
        ("kernels.sort.keys.RUN", 64, {"sort"}),
        ("kernels.sort.gating._choose", abs, {"route_experts"}),
    ],
)
def test_a_schedule_or_threshold_is_in_the_fingerprints_of_its_operators(monkeypatch, part, value, operators):
    before = {name: fingerprint(OPERATORS[name]) for name in ("add", "cumsum", "route_experts", "conv2d", "sort")}
    monkeypatch.setattr(f"opwright.{part}", value)
    assert {name for name in before if fingerprint(OPERATORS[name]) != before[name]} == operators


def test_fingerprints_are_distinct():
    assert len({fingerprint(OPERATORS[name]) for name in support.built_in()}) == len(support.built_in())


@pytest.fixture
def recorded(tmp_path, monkeypatch, capsys):
    """A folder with a real record of two operators, and its page. Gives the cell of an operator on the CPU."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    monkeypatch.setattr(selection, "OPERATORS", {"copy": ow.copy, "pad_reflect_1d": ow.pad_reflect_1d})
    assert main(["check", "--device", "cpu", "--jobs", "0", "--record", "records"]) == 0

    def cell(name):
        assert main(["support"]) == 0
        row = next(x for x in Path("docs/ops.md").read_text().splitlines() if x.startswith(f"| `{name}` |"))
        return row.split(" | ")[2]

    return cell


def edit_record(old, new):
    (path,) = Path("records").iterdir()
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_record_names_what_ran(recorded):
    (record,), cpu = records.read_all(Path("records")), ow.backends.find_device("cpu")
    facts = [record.facts[key] for key in ("device", "driver", "opwright", "extent", "seed")]
    assert facts == [cpu.description, cpu.driver, ow.__version__, "sample", 0]
    assert (recorded("copy"), recorded("add")) == ("all", "-")


def test_a_changed_operator_is_stale_and_no_other(recorded, monkeypatch):
    recorded("copy")
    assert main(["support", "--check"]) == 0
    monkeypatch.setattr(ow.copy, "definition", replace(ow.copy.definition, cases=ow.copy.definition.cases[1:]))
    assert main(["support", "--check"]) == 1
    assert (recorded("copy"), recorded("pad_reflect_1d")) == ("stale", "all")


def test_an_operator_without_a_row_fails_the_check(recorded, monkeypatch, capsys):
    recorded("copy")
    monkeypatch.setitem(OPERATORS, "newer", ow.copy)
    assert main(["support", "--check"]) == 1
    assert "no row for newer" in capsys.readouterr().out


def test_107_of_ggmls_120_rows_are_served_and_no_other_is_named():
    named = {row for name in support.built_in() for row in OPERATORS[name].definition.ggml}
    assert named < set(ggml_rows.ROWS)
    assert "Of the 120 rows of ggml's operator table, 107 are served." in support.page([])
    assert "\n| TOP_K_MASK | - |\n" in support.page([])


def test_the_page_shows_what_serves_each_row(monkeypatch):
    assert "\n| MUL_MAT | `linear`, `matmul` |\n" in support.page([])
    monkeypatch.delitem(OPERATORS, "cumsum")
    assert "\n| CUMSUM | - |\n" in support.page([])
    assert "106 are served" in support.page([])


def test_the_reference_has_every_operator_once_under_a_subject():
    headings = [line[4:] for line in support.reference().splitlines() if line.startswith("### ")]
    assert sorted(headings) == sorted({*ow.ops.NAMES, *support.built_in()})
    assert [name for name in headings if not getattr(ow, name).__doc__] == []
    assert list(definitions.by_subject()) == list(definitions.SUBJECTS)


def test_an_entry_of_the_reference(monkeypatch):
    monkeypatch.setattr("opwright.ops.definition.OPERATORS", {})

    @ow.op(reference=abs, accuracy=ow.Accuracy("|x| eps"), dtypes=("float16",), cases=[ow.case(ow.data(3))])
    def mine(x: ow.Tensor, *, mode: str = "up") -> ow.Tensor:
        """Of [*batch], `2 * x`:

            x * 2
        That is all.
        """

    assert definitions.entry("mine", mine).split("\n\n") == [
        "### mine",
        '```text\now.mine(x, *, mode="up")\n```',
        r"Of [\*batch], `2 * x`:",
        "    x * 2\nThat is all.",
        "Dtypes: f16. Bound: \\|x\\| eps.\n",
    ]


def test_a_changed_or_missing_reference_fails_the_check(recorded, monkeypatch, capsys):
    recorded("copy")
    monkeypatch.setattr(ow.copy, "__doc__", "Something else.")
    assert main(["support", "--check"]) == 1
    assert "operators.md: the page differs from the definitions" in capsys.readouterr().out
    recorded("copy")
    assert main(["support", "--check"]) == 0
    Path("docs/operators.md").unlink()
    assert main(["support", "--check"]) == 1
    assert main(["support", "--page", "docs/operators.md"]) == 2


def test_a_run_can_contradict_a_record(recorded, capsys):
    report = ow.check.run("copy", device="cpu")
    assert not list(records.contradictions(report, records.read_all(Path("records"))))
    edit_record('"passed": "f32 ', '"failed": "f32", "passed": "')
    (contradiction,) = records.contradictions(report, records.read_all(Path("records")))
    assert contradiction.startswith("copy f32: passed on cpu, but failed in the record")
    assert recorded("copy") == "**failed** f32"
    capsys.readouterr()
    assert main(["support", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["operators"]["copy"]["cpu"]["f32"] == "failed"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"format": 1', '"format": 2', "format is 2"), ("}}", "", "not a usable"), ('"driver"', '"x"', "lacks 'driver'")],
)
def test_a_damaged_record(recorded, capsys, old, new, message):
    edit_record(old, new)
    assert main(["support"]) == 2
    assert message in capsys.readouterr().err
