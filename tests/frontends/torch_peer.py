"""Eager PyTorch as the peer of `torch.compile(backend="opwright")`."""

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Without earlier graphs, and with eager mode in full float32."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def place_for(device):
    """Where PyTorch keeps the tensors of a model that runs on one of our devices."""
    return device.name if device.backend == "cuda" and torch.cuda.is_available() else "cpu"


def compiled(function, dynamic=None, fullgraph=False, **options):
    options = {"fallback": False, **options}
    return torch.compile(function, backend="opwright", dynamic=dynamic, fullgraph=fullgraph, options=options)


def agrees(function, *args, tolerance=None, **options):
    """With `fullgraph`, so that no part of it can run in eager mode unseen."""
    actual = compiled(function, fullgraph=True, **options)(*args)
    torch.testing.assert_close(actual, function(*args), rtol=tolerance, atol=tolerance, equal_nan=True)


def watched(monkeypatch, owner, name):
    """A list that gets the arguments of each call of a function."""
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls
