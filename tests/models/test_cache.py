"""The paged cache on its own: who holds which block, and growth on a device that is nearly full."""

import numpy as np
import pytest

import opwright as ow
from opwright import backends
from opwright.models.llm.cache import Cache
from opwright.models.llm.context import Context, Span
from opwright.models.llm.holding import Holding
from opwright.models.llm.state import BLOCK, Paged

LAYERS = 8
#: Of one block in all the layers.
BLOCK_BYTES = LAYERS * 2 * BLOCK * 64 * 4


def cache_of(blocks=1000, window=None):
    """On a device with memory for so many blocks."""
    device = backends.limited(ow.device("cpu"))
    device.name, device.memory_bytes = "small", blocks * BLOCK_BYTES
    return Cache([Paged(1, (64, 64), window)] * LAYERS, [device] * LAYERS, "float32", 1 << 20, lambda: None)


def advance(cache, context, count):
    """What a step does to the cache, but for filling it."""
    context.extend([0] * (count - context.pending))
    cache.prepare(context.holding, count)
    context.holding.advance(count)
    return context


def sizes(cache):
    return {state.shape[1] // BLOCK for layer in range(LAYERS) for state in cache.state_of(layer)}


@pytest.mark.parametrize("memory", [41, 47, 54, 62])
def test_a_cache_that_cannot_double_takes_less(memory):
    cache = cache_of(memory)
    context = advance(cache, Context(cache, None), 32 * BLOCK)
    for layer in range(LAYERS):
        cache.state_of(layer)[0].assign(layer)
    advance(cache, context, 1)
    (size,) = sizes(cache)
    assert 34 <= size < memory
    assert [cache.state_of(layer)[0].value[0, 33 * BLOCK - 1, 0].item() for layer in range(LAYERS)] == [*range(LAYERS)]


@pytest.mark.parametrize("before", [0, 8])
def test_a_sequence_that_does_not_fit_leaves_the_memory_free(before):
    cache = cache_of(40)
    context = advance(cache, Context(cache, None), before * BLOCK)
    with pytest.raises(MemoryError, match=r"cache cannot grow to hold 3,840 tokens: .*small cannot allocate"):
        advance(cache, context, (60 - before) * BLOCK)
    assert sizes(cache) == ({before + 1} if before else set())


def test_a_fork_that_another_thread_makes_during_a_sweep_keeps_its_blocks(monkeypatch):
    cache = cache_of()
    trunk = advance(cache, Context(cache, None), 8 * BLOCK)
    forks, numbers = [], Holding.numbers

    def interrupted(holding, key):
        if not forks:
            forks.append(trunk.fork())
            trunk.rewind(0)
        return numbers(holding, key)

    monkeypatch.setattr(Holding, "numbers", interrupted)
    other = advance(cache, Context(cache, None), BLOCK)
    assert not set(other.holding.tables[None]) & set(forks[0].holding.tables[None])


def test_a_window_never_goes_back_to_a_mark_inside_an_image():
    cache = cache_of(window=21)
    context = Context(cache, None)
    context.become([0] * 40, [Span(4, ow.tensor(np.zeros((32, 1), np.float32), device="cpu"), "a", bidirectional=True)])
    context.mark(32)
    for count in (4, 32, 4, 400, 100):
        advance(cache, context, count)
    context.rewind(200)
    assert context.cached == 4
