"""The Ray Data stages on two workers, against the same model in this process."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

pytest.importorskip("ray.data")

import pyarrow.parquet
import ray
from local_cluster import wait_until

import opwright as ow
from opwright.errors import ArgumentError, ArgumentTypeError
from opwright.ray import embed, generate, stages

ROWS = 120
BATCH = 8
#: This row has no text. The actor that gets the other is killed.
BAD_ROW = 21
FATAL_ROW = 60
TEXTS = [None if row == BAD_ROW else f"the cat {'abcdefghijkl'[row // 10]} {'z' * (row % 10)}" for row in range(ROWS)]
GOOD_TEXTS = [text for text in TEXTS if text]


def rows_despite_a_kill(cluster, stage, worker, folder, monkeypatch):
    """Read, run the stage and write. A worker dies with some batches finished and one under way."""
    note = folder / "node"
    texts = TEXTS

    class Stalling(getattr(stages, worker)):
        def __call__(self, batch):
            result = super().__call__(batch)
            if FATAL_ROW in batch["id"].to_pylist() and not note.exists():
                note.write_text(ray.get_runtime_context().get_node_id())
                time.sleep(600)
            return result

    def victim():
        return (note.exists() and note.read_text()) or (job.done() and (job.result() or "no node"))

    monkeypatch.setattr(stages, worker, Stalling)
    source = ray.data.range(ROWS, override_num_blocks=ROWS // BATCH).map(lambda row: row | {"text": texts[row["id"]]})
    job = ThreadPoolExecutor(1).submit(stage(source).write_parquet, folder / "out")
    cluster.kill_worker(wait_until(victim))
    job.result(timeout=300)
    rows = pyarrow.parquet.read_table(folder / "out").sort_by("id").to_pylist()
    assert [(row["id"], row["text"]) for row in rows] == list(enumerate(TEXTS))
    return rows


@pytest.mark.long
def test_embedding_keeps_every_row_once_when_a_worker_dies(cluster, encoder, tmp_path, monkeypatch):
    expected = ow.models.load(encoder, "cpu").embed(GOOD_TEXTS, normalize=True)

    def stage(source):
        return embed(source, encoder, batch_size=BATCH, normalize=True)

    rows = rows_despite_a_kill(cluster, stage, "Embedder", tmp_path, monkeypatch)
    bad = rows.pop(BAD_ROW)
    assert bad["embedding"] is None and "must be a string, not None" in bad["embedding_error"]
    assert {row["embedding_error"] for row in rows} == {None}
    np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=1e-5)


@pytest.mark.long
def test_generating_keeps_every_row_once_when_a_worker_dies(cluster, language_model, tmp_path, monkeypatch):
    expected = ow.models.load(language_model, "cpu", max_streams=8).generate_many(GOOD_TEXTS, max_tokens=6)
    assert len({answer.text for answer in expected}) > 10

    def stage(source):
        options = {"max_streams": 8}
        return generate(source, language_model, column="text", batch_size=BATCH, load_options=options, max_tokens=6)

    rows = rows_despite_a_kill(cluster, stage, "Generator", tmp_path, monkeypatch)
    bad = rows.pop(BAD_ROW)
    assert (bad["answer"], bad["answer_tokens"]) == (None, None) and "not None" in bad["answer_error"]
    found = [(row["answer"], row["answer_tokens"], row["answer_finish_reason"], row["answer_error"]) for row in rows]
    assert found == [(answer.text, len(answer.tokens), answer.finish_reason, None) for answer in expected]


@pytest.mark.long
def test_a_wrong_option_ends_the_job(cluster, language_model):
    stage = generate(ray.data.from_items([{"prompt": "Hi"}]), language_model, workers=1, temperature=-1)
    with pytest.raises(ray.exceptions.RayError, match="temperature must be finite and not negative"):
        stage.take_all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a positive integer, and is 0"),
        ({"workers": 1.5}, "workers must be a positive integer, and is 1.5"),
        ({"device": "cuda:1"}, "Ray chooses which GPU"),
        ({"logprobs": 2}, "no column holds them"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        generate(Mock(ray.data.Dataset), "model", **arguments)


def test_a_list_is_no_data_set():
    with pytest.raises(ArgumentTypeError, match=r"dataset must be a ray\.data\.Dataset, not list"):
        embed(["Hi"], "model")
