"""A program that was written against a release still works, and what a release stored still opens."""

import base64
import json
import os
import pickle
from functools import cache
from pathlib import Path

import pytest
from releases import converted, snapshot, surface

from opwright import backends
from opwright.check import records

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


@cache
def current():
    if os.environ.get("CI") != "true":
        pytest.importorskip("ray", reason="some of the interface needs the extras")
    return surface.describe()


def recorded(file):
    """A test parameter for each entry that a release has in this file."""
    return [
        pytest.param(release, name, entry, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, entry in json.loads((release / file).read_bytes()).items()
    ]


def test_the_first_release_is_recorded():
    assert "6bd0ce9" in [release.name for release in RELEASES]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_name_parameter_and_flag_is_still_there(release):
    assert list(surface.breaks(json.loads((release / "surface.json").read_bytes()), current())) == []


@pytest.mark.parametrize(("release", "name", "entry"), recorded("pickles.json"))
def test_a_pickle_opens_whole(release, name, entry):
    assert snapshot.contents(pickle.loads(base64.b64decode(entry["pickle"]))) == entry["holds"]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_check_record_opens_whole(release):
    stored = json.loads((release / "records" / "cpu.json").read_bytes())
    (record,) = records.read_all(release / "records")
    assert record.facts == {key: value for key, value in stored.items() if key not in ("format", "operators")}
    assert {name: (entry.definition, " ".join(entry.cells)) for name, entry in record.entries.items()} == {
        name: (row["definition"], row["passed"]) for name, row in stored["operators"].items()
    }


@pytest.mark.parametrize(("release", "command", "fields"), recorded("reports.json"))
def test_a_json_report_keeps_its_fields(release, command, fields, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_NO_FALLBACK", "1")
    if not backends.status("opencl").devices:  # these fields are a driver's own claims, and only it makes them all
        fields = [field for field in fields if ".float_mode." not in field]
    assert set(fields) <= set(snapshot.report_fields(command, release / "records"))


@pytest.mark.parametrize(("release", "name", "entry"), recorded("converted.json"))
def test_a_converted_model_gives_the_same_results(release, name, entry, tmp_path):
    # The logits are near 1, and the KV cache rounds to float16.
    expected = entry["results"] | {"logits": pytest.approx(entry["results"]["logits"], abs=5e-3)}
    assert converted.results(entry, tmp_path / "model.gguf") == expected


FLAG = {"values": None, "required": False, "choices": ["a", "b"], "default": "a"}
X, Y = "x POSITIONAL_OR_KEYWORD", "y POSITIONAL_OR_KEYWORD 1"


@pytest.mark.parametrize(
    ("before", "after", "allowed"),
    [
        ([X, Y], [X, Y, "z KEYWORD_ONLY None"], True),
        ([X, Y], [X], False),
        ([X, Y], [Y, X], False),
        ([X, Y], [X, "y POSITIONAL_OR_KEYWORD 2"], False),
        ([X, Y], [X, "y KEYWORD_ONLY 1"], False),
        ([X, Y], [X, Y, "z KEYWORD_ONLY"], False),
        ([X], None, False),
        (FLAG, FLAG | {"choices": ["a", "b", "c"]}, True),
        (FLAG, FLAG | {"choices": ["a"]}, False),
        (FLAG, FLAG | {"default": "b"}, False),
        (FLAG, FLAG | {"required": True}, False),
        (FLAG, FLAG | {"values": 0}, False),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(before, after, allowed):
    assert (not list(surface.breaks({"f": before}, {"f": after}))) == allowed
    assert list(surface.breaks({"f": before}, {}))
