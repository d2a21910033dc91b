"""A real server on loopback, in a thread, and ways to talk to it."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

import openai

from opwright.server import Limits, create_app
from opwright.server.running import listen, server_for, url_of

TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}[assistant]"
    "<think>{% if not enable_thinking %}</think>{% endif %}{{ opening }}"
)
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
#: It takes far longer than any test waits.
ENDLESS = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True}


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


@contextmanager
def serving(models, *, api_key=None, origins=(), **limits):
    limits = Limits(**limits)
    server = server_for(create_app(models, api_key=api_key, limits=limits, origins=origins), limits)
    with listen("127.0.0.1", 0) as listener:
        url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(60)
    assert not thread.is_alive()


def client_of(url, api_key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0)


def connect(url):
    return closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=120))


@contextmanager
def pending(url, path, body=None, headers=None, method=None):
    """A request that has been sent. To leave the block is to hang up."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    with connect(url) as connection:
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        yield connection


def fetch(url, path, body=None, headers=None, method=None):
    with pending(url, path, body, headers, method) as connection:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())


def refusal(reply, status):
    """The error of a reply that must have this status and OpenAI's form."""
    assert reply.status == status, reply.text
    assert reply.json["error"].keys() == {"message", "type", "param", "code"}
    return reply.json["error"]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_idle(model):
    status = model.status()
    return not (status.running or status.waiting or status.held_blocks)


def finished(generation):
    for _ in generation:
        pass
    return generation
