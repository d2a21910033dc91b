"""Who may ask, how much, and what happens when a client or the model misbehaves."""

import logging
import socket
from urllib.parse import urlsplit

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import ENDLESS, HELLO, client_of, connect, eventually, fetch, is_idle, pending, refusal, serving

from opwright.errors import ArgumentError, ArgumentTypeError
from opwright.models.llm.controls.answer import Answer
from opwright.server import Limits, create_app, load_models
from opwright.server.app import _ROUTES

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
ROUTE = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}


def metric(url, name, **labels):
    samples = [
        each for family in text_string_to_metric_families(fetch(url, "/metrics").text) for each in family.samples
    ]
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def test_a_key_guards_every_route_but_health(language_model):
    with serving({"tiny": language_model}, api_key="secret") as url:
        for path in (*_ROUTES, "/other"):
            for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "Basic secret"}):
                assert refusal(fetch(url, path, headers=headers), 401)["code"] == "invalid_api_key"
        assert fetch(url, "/health").json == {"status": "ok"}
        with client_of(url, "secret") as client:
            assert client.models.list().data[0].id == "tiny"


def test_web_pages_are_refused_unless_their_origin_is_allowed(address, language_model):
    page = {"origin": "https://page.example"}
    asking = page | {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for reply in (fetch(address, ROUTE, SHORT, page), fetch(address, ROUTE, None, asking, "OPTIONS")):
        assert reply.status == 403 and "access-control-allow-origin" not in reply.headers
    assert "Host" in refusal(fetch(address, ROUTE, SHORT, {"host": "page.example"}), 403)["message"]
    with serving({"tiny": language_model}, origins=[page["origin"]]) as url:
        for reply in (fetch(url, ROUTE, SHORT, page), fetch(url, ROUTE, None, asking, "OPTIONS")):
            assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, page["origin"])


def test_an_unknown_route_and_a_wrong_method(address):
    assert refusal(fetch(address, "/chat/completions", SHORT), 404)["code"] == "unknown_url"
    assert "POST" in refusal(fetch(address, ROUTE), 405)["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"top_p": NaN}', b'{"top_p": 1e999}', b"[" * 100_000],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_no_json_object_is_refused(address, body):
    assert "the body" in refusal(fetch(address, ROUTE, body), 400)["message"]


def test_a_large_body_is_refused_whether_or_not_it_declares_its_length(language_model):
    with serving({"tiny": language_model}, body_bytes=1000) as url:
        assert refusal(fetch(url, ROUTE, b"", {"content-length": "1001"}), 413)["code"] == "limit_exceeded"
        assert refusal(fetch(url, ROUTE, iter([b" " * 600] * 2)), 413)["code"] == "limit_exceeded"
        assert fetch(url, ROUTE, SHORT).status == 200


def test_the_bodies_under_way_share_a_limit(language_model):
    padded = {"padding": " " * 600}
    with serving({"tiny": language_model}, buffered_bytes=1000) as url:
        with pending(url, ROUTE, ENDLESS | padded):
            eventually(lambda: language_model.status().running)
            assert refusal(fetch(url, ROUTE, SHORT | padded), 429)["code"] == "server_busy"
        eventually(lambda: fetch(url, ROUTE, SHORT | padded).status == 200)


def test_a_request_that_never_ends_is_dropped(language_model):
    with serving({"tiny": language_model}, upload_seconds=0.5) as url:
        assert "slowly" in refusal(fetch(url, ROUTE, b"{", {"content-length": "9"}), 408)["message"]
        with connect(url) as connection, pytest.raises(ConnectionError):
            connection.send(b"GET /health HTTP/1.1\r\n")
            connection.sock.recv(1) or connection.sock.sendall(b"a" * (1 << 24))


def test_a_full_queue_is_a_429_until_there_is_room(language_model):
    with serving({"tiny": language_model}, queue=1) as url:
        with pending(url, ROUTE, ENDLESS | {"n": 5}):
            eventually(lambda: (language_model.status().running, language_model.status().waiting) == (4, 1))
            reply = fetch(url, ROUTE, SHORT)
            assert (refusal(reply, 429)["type"], reply.headers["retry-after"]) == ("rate_limit_error", "1")
        eventually(lambda: is_idle(language_model))
        assert fetch(url, ROUTE, SHORT).status == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        (ROUTE, ENDLESS),
        ("/v1/chat/completions", {"messages": HELLO, "ignore_eos": True}),
        ("/v1/responses", {"input": "a", "ignore_eos": True}),
    ],
)
def test_a_hang_up_frees_the_slot_and_the_blocks(address, language_model, route, body, stream):
    before = language_model.status().generated_tokens
    hung_up = metric(address, "opwright_requests_total", status="499")
    with pending(address, route, body | {"stream": stream}):
        eventually(lambda: language_model.status().generated_tokens > before)
    eventually(lambda: is_idle(language_model))
    assert language_model.status().generated_tokens < before + ENDLESS["max_tokens"]
    assert metric(address, "opwright_requests_total", status="499") == hung_up + 1
    assert metric(address, "opwright_admitted") == 0


def test_a_reader_that_stalls_gives_up_its_slot_and_is_dropped(language_model):
    body = b'{"prompt": "a", "max_tokens": -1, "ignore_eos": true, "stream": true, "logprobs": 20, "n": 4}'
    with serving({"tiny": language_model}, stall_seconds=2) as url, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", urlsplit(url).port))
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        eventually(lambda: language_model.status().running == 4)
        assert fetch(url, ROUTE, SHORT).json["usage"]["completion_tokens"] == 3
        eventually(lambda: metric(url, "opwright_requests_total", status="499") == 1)
        eventually(lambda: is_idle(language_model))


def test_a_failure_midway_ends_only_its_own_request(client, language_model, monkeypatch, caplog):
    def push(answer, token):
        if answer.request.seed == 13 and answer.tokens:
            raise RuntimeError(private)
        return original(answer, token)

    private = "words of the request"
    original = Answer.push
    monkeypatch.setattr(Answer, "push", push)
    options = {"model": "tiny", "max_tokens": 200, "extra_body": {"ignore_eos": True}}
    healthy = client.completions.create(prompt="a", stream=True, **options)
    with pytest.raises(openai.InternalServerError):
        client.completions.create(prompt="a", seed=12, n=2, **options)
    with pytest.raises(openai.APIError, match="the server failed"):
        list(client.completions.create(prompt="a", seed=13, stream=True, **options))
    *_, last = client.responses.create(input="a", stream=True, extra_body={"seed": 13, "ignore_eos": True})
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    assert list(healthy)[-1].choices[0].finish_reason == "length"
    assert "RuntimeError" in caplog.text and private not in caplog.text
    eventually(lambda: is_idle(language_model))


def test_a_request_has_one_line_of_log_without_its_text(address, caplog):
    caplog.set_level(logging.INFO, "opwright.server")
    replies = [
        fetch(address, f"{ROUTE}?private", SHORT | {"prompt": "private", "model": "private\n"}),
        fetch(address, ROUTE, SHORT | {"top_p": "private"}, {"x-request-id": "private"}),
        fetch(address, "/private%0A"),
    ]
    ids = [reply.headers["x-request-id"] for reply in replies]
    eventually(lambda: ids[-1] in caplog.text)
    lines = [line for line in caplog.messages if line.endswith(tuple(ids))]
    assert [line.split()[:2] for line in lines] == [[ROUTE, "200"], [ROUTE, "400"], ["other", "404"]]
    assert "model=tiny prompt=7 cached=0 generated=3" in lines[0]
    assert "private" not in caplog.text + "".join(str(reply.headers) for reply in replies)


def test_the_metrics_count_requests_and_tokens(address):
    names = ("requests_total", "generated_tokens_total", "time_to_first_token_seconds_count")
    before = [metric(address, f"opwright_{name}", model="tiny") for name in names]
    fetch(address, ROUTE, SHORT)
    assert [metric(address, f"opwright_{name}", model="tiny") - old for name, old in zip(names, before)] == [1, 3, 1]
    assert metric(address, "opwright_streams_max") == 4


def test_bad_arguments_are_refused(language_model, chat_folder):
    calls = {
        "a model to serve": lambda: create_app({}),
        "must be a LanguageModel": lambda: create_app({"a": "a name"}),
        "API key": lambda: create_app({"a": language_model}, api_key=""),
        "the limit queue": lambda: Limits(queue=-1),
        "must be a list": lambda: load_models(str(chat_folder)),
        "context": lambda: load_models([chat_folder], context=0),
        "no option 'streams'": lambda: load_models([chat_folder], streams=2),
    }
    for words, call in calls.items():
        with pytest.raises((ArgumentError, ArgumentTypeError), match=words):
            call()
