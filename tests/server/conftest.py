import json
import sys
from pathlib import Path

import openai
import pytest

sys.path.append(str(Path(__file__).parents[1] / "models"))  # its makers of small models import each other by name

from serving import TEMPLATE, serving
from tiny import END, write_model

import opwright as ow
from opwright.server import load_models


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    """A random model with a token for each byte. Its context is long, so an answer can outlast a test."""
    folder = write_model(tmp_path_factory.mktemp("chat"), max_position_embeddings=1 << 16)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "chat_template": TEMPLATE}))
    return folder


@pytest.fixture(scope="session")
def language_model(chat_folder):
    return ow.models.load(chat_folder, "cpu", max_streams=4)


@pytest.fixture(scope="session")
def address(language_model):
    with serving({"tiny": language_model}) as url:
        yield url


@pytest.fixture
def client(address):
    with openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def encoders():
    names = ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
    return load_models(names, "cpu", warm_up=False, max_streams=4, quantize=None)
