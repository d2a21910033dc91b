"""What an actor does with one batch. These need no cluster."""

import numpy as np
import pytest

pytest.importorskip("ray.data")

import pyarrow as pa

import opwright as ow
from opwright.errors import ArgumentError, DeviceError
from opwright.ray.placement import Placement
from opwright.ray.workers import Embedder, Generator, Job


def start(worker, model, load_options=None, **options):
    """It keeps this process's thread count as it is."""
    return worker(Job(model, "in", "out", load_options or {}, options), Placement(1, "cpu", ow.device("cpu").threads))


@pytest.fixture(scope="module")
def generator(language_model):
    return start(Generator, language_model, {"max_streams": 8, "cache_tokens": 256}, max_tokens=4)


@pytest.fixture(scope="module")
def embedder(encoder):
    return start(Embedder, encoder, truncate=False)


@pytest.mark.parametrize(
    "prompts",
    [
        [[1, 2, 3], [7]],
        [[{"role": "user", "content": "Hi"}], [{"role": "user", "content": "Ho", "name": "Al"}]],
    ],
)
def test_a_prompt_may_be_token_ids_or_messages(generator, prompts):
    expected = [answer.text for answer in generator.model.generate_many(prompts, max_tokens=4)]
    assert generator(pa.table({"in": prompts}))["out"].to_pylist() == expected


def test_the_rows_beside_a_refused_one_run_as_one_batch(generator, monkeypatch, caplog):
    calls = []
    generate_many = generator.model.generate_many

    def recorded(prompts, **controls):
        calls.append((prompts, generate_many(prompts, **controls)))
        return calls[-1][1]

    monkeypatch.setattr(generator.model, "generate_many", recorded)
    first, long, last = generator(pa.table({"in": ["a", "x" * 300, "b"]})).to_pylist()
    ((prompts, answers),) = calls
    assert prompts == ["a", "b"] and [first["out"], last["out"]] == [answer.text for answer in answers]
    assert long["out"] is None and "do not fit the context" in long["out_error"]
    assert "1 of 3 rows were refused: see out_error" in caplog.text


@pytest.mark.parametrize("name", ["embedder", "generator"])
def test_a_batch_of_refused_rows_has_the_same_columns(name, request):
    worker = request.getfixturevalue(name)
    refused = worker(pa.table({"in": [None, "a " * 300]}))
    assert refused.schema == worker(pa.table({"in": ["a"]})).schema
    assert (refused["out"].null_count, refused["out_error"].null_count) == (2, 0)


def test_an_embedding_is_a_list_of_float32_of_fixed_size(embedder):
    column = embedder(pa.table({"in": ["the cat", "a dog"]}))["out"]
    assert column.type == pa.list_(pa.float32(), embedder.model.width)
    np.testing.assert_array_equal(column.to_pylist(), embedder.model.embed(["the cat", "a dog"]))


def test_a_failed_device_is_no_fault_of_a_row(embedder, monkeypatch):
    def lost(*args, **kwargs):
        raise DeviceError("the device is lost")

    monkeypatch.setattr(embedder.model, "embed", lost)
    with pytest.raises(DeviceError):
        embedder(pa.table({"in": ["a"]}))


@pytest.mark.parametrize(
    ("columns", "message"),
    [(["text"], r"column is 'in', and the data set has \['text'\]"), (["in", "out"], "a column 'out' already")],
)
def test_a_missing_column_and_a_taken_name_are_refused(embedder, columns, message):
    with pytest.raises(ArgumentError, match=message):
        embedder(pa.table({name: ["a"] for name in columns}))
