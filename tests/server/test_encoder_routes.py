"""/v1/embeddings, /v1/rerank and the choice among several models."""

import asyncio
import threading

import numpy as np
import openai
import pytest
from serving import client_of, fetch, refusal, serving

from opwright.server.batching import Batcher

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
TEXTS = ["Cats sleep all day.", "Paris is the capital of France.", "Rome is in Italy."]
EMBEDDER = "all-minilm-l6-v2"


@pytest.fixture(scope="module")
def url(encoders, language_model):
    with serving(encoders | {"one": language_model, "two": language_model}, texts=4) as url:
        yield url


@pytest.fixture
def client(url):
    with client_of(url) as client:
        yield client


def test_embeddings_as_base64_and_as_floats(client, encoders):
    model, _ = encoders.values()
    for form in (openai.omit, "float"):  # left to itself, the client asks for base64
        answer = client.embeddings.create(model=EMBEDDER, input=TEXTS, encoding_format=form)
        np.testing.assert_allclose([item.embedding for item in answer.data], model.embed(TEXTS), atol=1e-6)
        assert [item.index for item in answer.data] == [0, 1, 2]
        assert answer.usage.prompt_tokens == sum(len(model.tokenize(text)) for text in TEXTS)


def test_fewer_dimensions_have_length_one(client):
    (item,) = client.embeddings.create(model=EMBEDDER, input=TEXTS[0], dimensions=8).data
    assert (len(item.embedding), np.linalg.norm(item.embedding)) == (8, pytest.approx(1))


def test_a_long_text_is_cut_only_on_request(client):
    with pytest.raises(openai.BadRequestError, match="302 tokens") as raised:
        client.embeddings.create(model=EMBEDDER, input="cat " * 300)
    assert raised.value.code == "context_length_exceeded"
    answer = client.embeddings.create(model=EMBEDDER, input="cat " * 300, extra_body={"truncate": True})
    assert answer.usage.total_tokens == 256


def test_reranking_gives_the_best_first(client, encoders):
    _, model = encoders.values()
    query = "What is the capital of France?"
    body = {"query": query, "documents": [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]], "top_n": 2}
    results = client.post("/rerank", body=body, cast_to=object)["results"]
    assert [(result["index"], result["document"]["text"]) for result in results] == [(1, TEXTS[1]), (2, TEXTS[2])]
    assert [result["relevance_score"] for result in results] == pytest.approx(model.rerank(query, TEXTS)[1:])


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("embeddings", {}, "input"),
        ("embeddings", {"input": []}, "input"),
        ("embeddings", {"input": ["a"] * 5}, "input"),
        ("embeddings", {"input": [[1, 2]]}, "input"),
        ("embeddings", {"input": ["a", None]}, "input[1]"),
        ("embeddings", {"input": "a", "dimensions": 385}, "dimensions"),
        ("embeddings", {"input": "a", "model": "one"}, "model"),
        ("rerank", {"documents": ["a"]}, "query"),
        ("rerank", {"query": "a", "documents": [1]}, "documents[0]"),
    ],
)
def test_a_bad_field_is_named(url, route, body, param):
    assert refusal(fetch(url, f"/v1/{route}", body), 400)["param"] == param


def test_the_models_are_listed(client, encoders):
    assert [model.id for model in client.models.list()] == [*encoders, "one", "two"]
    assert [client.models.retrieve(name).task for name in encoders] == ["embedding", "reranking"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("three")


def test_a_request_chooses_a_model_and_cannot_load_one(client, chat_folder):
    assert client.completions.create(model="two", prompt="a", max_tokens=1).model == "two"
    with pytest.raises(openai.NotFoundError, match="is not served here"):
        client.completions.create(model=str(chat_folder), prompt="a")
    with pytest.raises(openai.NotFoundError, match="no model for transcription"):
        client.audio.transcriptions.create(model="whisper-1", file=b"a")


def test_waiting_texts_share_a_batch_and_a_bad_one_fails_alone():
    batches = []
    began, go = threading.Event(), threading.Event()

    def embed(texts):
        began.set()
        go.wait()
        batches.append(texts)
        return np.array([[float(text)] for text in texts])

    async def crowd():
        batcher = Batcher(embed)
        first = asyncio.create_task(batcher.embed(["1"]))
        await asyncio.to_thread(began.wait)
        others = [asyncio.create_task(batcher.embed(texts)) for texts in (["2", "3"], ["bad"], ["4"])]
        await asyncio.sleep(0)
        go.set()
        return await asyncio.gather(first, *others, return_exceptions=True)

    first, second, bad, last = asyncio.run(crowd())
    assert batches[:2] == [["1"], ["2", "3", "bad", "4"]]
    assert [rows.tolist() for rows in (first, second, last)] == [[[1]], [[2], [3]], [[4]]]
    assert isinstance(bad, ValueError)
