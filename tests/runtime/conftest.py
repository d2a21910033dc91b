import os
import subprocess
import sys
import textwrap

import pytest

import opwright as ow
from opwright import backends


@pytest.fixture(autouse=True)
def cpu_by_default(monkeypatch):
    monkeypatch.setenv("OPWRIGHT_DEVICE", "cpu")


@pytest.fixture
def twin():
    """Makes another device, with lower limits and memory of its own."""

    def make(device="cpu", memory=None, **limits):
        made = backends.limited(ow.device(device), **limits)
        made.name, made.memory_bytes = "small", memory or made.memory_bytes
        return made

    return make


@pytest.fixture
def python():
    """Starts a script in a process of its own."""

    def start(script, **variables):
        command = [sys.executable, "-c", "import numpy as np, opwright as ow\n" + textwrap.dedent(script)]
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start
