"""The Ray Serve deployment on two workers, driven by OpenAI's client."""

import json
import re
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import numpy as np
import pytest

pytest.importorskip("ray.serve")

import openai
from local_cluster import wait_until
from ray import serve

import opwright as ow
from opwright.errors import ArgumentError
from opwright.ray import application
from opwright.server import load_models

KEY = "secret"
HELLO = {"model": "chat", "messages": [{"role": "user", "content": "Hello"}], "temperature": 0}
MOST_TOKENS = 90_000
ENDLESS = HELLO | {"max_tokens": MOST_TOKENS, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def replicas_on_loopback(monkeypatch):
    """Serve opens a gRPC port of its own in each replica, on every interface, and has no setting for that."""

    def load_in_replica(*args, **kwargs):
        from ray.serve._private import replica

        replica.add_port_to_grpc_server = lambda server, address: server.add_insecure_port("127.0.0.1:0")
        return load_models(*args, **kwargs)

    monkeypatch.setattr("opwright.ray.serving.load_models", load_in_replica)


@pytest.fixture
def client(cluster, replicas_on_loopback, language_model, encoder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    models = {"chat": language_model, "encoder": encoder}
    serve.run(application(models, api_key=KEY, load_options={"warm_up": False, "max_streams": 8}))
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, timeout=300) as client:
        yield client
    serve.shutdown()


def replica_nodes():
    details = serve.context._get_global_client().get_serve_details()  # the public way needs the dashboard
    deployment = details["applications"]["default"]["deployments"]["opwright"]
    return [replica["node_id"] for replica in deployment["replicas"] if replica["state"] == "RUNNING"]


def metric(client, name):
    """Of whichever replica answers."""
    text = client.get(str(client.base_url.join("/metrics")), cast_to=str)
    return float(re.search(rf'^opwright_{name}{{model="chat"}} (.+)$', text, re.MULTILINE)[1])


def check_answers(client, answer, embedding):
    assert client.chat.completions.create(**HELLO, max_tokens=8).choices[0].message.content == answer
    chunks = client.chat.completions.create(**HELLO, max_tokens=8, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
    found = client.embeddings.create(model="encoder", input="the cat").data[0].embedding
    np.testing.assert_allclose(found, embedding, atol=1e-5)


def check_streams_and_hang_ups(client):
    """There must be one replica. It takes more requests at once than Serve's default of 5."""
    with ExitStack() as stack:
        streams = [stack.enter_context(client.chat.completions.create(**ENDLESS, stream=True)) for _ in range(6)]
        assert all(any(chunk.choices[0].delta.content for chunk in stream) for stream in streams)
        assert metric(client, "streams_running") == 6
    wait_until(lambda: metric(client, "streams_running") == 0)

    with closing(HTTPConnection("127.0.0.1", client.base_url.port)) as unstreamed:
        body = json.dumps(HELLO | {"max_tokens": MOST_TOKENS, "ignore_eos": True})
        unstreamed.request("POST", "/v1/chat/completions", body, client.auth_headers)
        wait_until(lambda: metric(client, "streams_running") == 1)
    wait_until(lambda: metric(client, "streams_running") == metric(client, "cache_held_blocks") == 0)
    assert metric(client, "generated_tokens_total") < MOST_TOKENS  # so none ran to its end


@pytest.mark.long
def test_the_deployment_answers_before_and_after_a_worker_dies(cluster, client, language_model, encoder):
    answer = "".join(ow.models.load(language_model, "cpu", max_streams=8).generate("Hello", 8))
    embedding = ow.models.load(encoder, "cpu").embed("the cat")
    doomed, survivor = replica_nodes()
    assert doomed != survivor
    assert cluster.listening_addresses() == {"127.0.0.1"}
    assert [model.id for model in client.models.list()] == ["chat", "encoder"]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    check_answers(client, answer, embedding)

    cluster.kill_worker(doomed)
    # Until Serve has noticed, a request may go to the dead replica and get a 500, which the client sends again.
    check_answers(client.with_options(max_retries=10), answer, embedding)
    wait_until(lambda: replica_nodes() == [survivor])
    check_streams_and_hang_ups(client)


@pytest.mark.parametrize(
    ("models", "arguments", "message"),
    [
        ("model", {}, "models must be a list or a dict of at least one model, and is 'model'"),
        ([], {}, "at least one model"),
        (["model"], {"replicas": 0}, "replicas must be a positive integer"),
        (["model"], {"api_key": ""}, "the API key must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(models, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        application(models, **arguments)
