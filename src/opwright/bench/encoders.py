"""Times a text encoder from strings to NumPy, on one short text and on batches of mixed lengths."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

import opwright as ow
from opwright.backends.device import Device
from opwright.bench import encoder_peer
from opwright.bench.contenders import Absent
from opwright.bench.encoder_peer import EncoderPeer
from opwright.bench.results import OURS, Row, Settings, WrongResult
from opwright.bench.timing import batched, interleave, on_gpu, wall_clock
from opwright.models import TextEncoder
from opwright.models.encoders.texts import Tokens
from opwright.models.formats.parameters import Array

_WORDS = "the a of in people city water school year light music story house river between early small makes found"
_QUERY = "which river makes the city"
#: The peer gets the best of these for each row.
_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_TOLERANCE = 1e-4
#: Quantised weights come with activations of 8 bits, which the peer's float32 graph does not have.
_QUANTIZED_TOLERANCE = 0.15


class _Case(NamedTuple):
    texts: int
    least_words: int
    most_words: int


_CASES = (_Case(1, 10, 10), _Case(64, 3, 30), _Case(32, 3, 126), _Case(16, 30, 240))


def measure(name: str, device: Device, settings: Settings) -> Iterator[Row]:
    loading = Row("load", name, device.name)
    peer = None
    with loading.guard(OURS):
        model = ow.models.load(name, device, kind=TextEncoder)
    if settings.peers and not loading.failures:
        with loading.guard(encoder_peer.NAME):
            try:
                if on_gpu(device):
                    raise Absent("it is timed only beside a CPU")
                peer = EncoderPeer(model._parts, settings.threads or 1)
            except Absent as reason:
                loading.notes.append(f"no {encoder_peer.NAME}: {reason}")
    if loading.failures:
        yield loading
    if OURS not in loading.failures:
        for case in _CASES:
            row = _compare(name, model, peer, _texts(case), settings)
            row.notes += loading.notes
            yield row


def _texts(case: _Case) -> list[str]:
    random = np.random.default_rng(case)
    counts = random.integers(case.least_words, case.most_words + 1, case.texts)
    return [" ".join(random.choice(_WORDS.split(), count)) for count in counts]


def _tokens(model: TextEncoder, texts: list[str]) -> list[Tokens]:
    parts = model._parts
    tokenize = partial(parts.pairing, _QUERY) if parts.pairing else parts.framing.singles
    return tokenize(texts, parts.default_prompt, model.max_length)


def _compare(name: str, model: TextEncoder, peer: EncoderPeer | None, texts: list[str], settings: Settings) -> Row:
    """Both sides tokenise in each call, with the same tokenizer."""
    lengths = [len(tokens.ids) for tokens in _tokens(model, texts)]
    sizes = f"{len(texts)} texts of {min(lengths)} to" if len(texts) > 1 else "1 text of"
    task = "rerank" if model.is_reranker else "embed"
    row = Row(task, f"{sizes} {max(lengths)} tokens, {name}", model.device.name, tokens=sum(lengths))
    ours: Callable[[list[str]], Array] = partial(model.rerank, _QUERY) if model.is_reranker else model.embed
    tolerance = _QUANTIZED_TOLERANCE if model._parts.network.is_quantized else _TOLERANCE
    calls: dict[str, Callable[[], Array]] = {OURS: partial(ours, texts)}
    if peer:
        with row.guard(encoder_peer.NAME):
            calls[encoder_peer.NAME] = _best_call(model, peer, texts, row)
    with row.guard(OURS):
        found = ours(texts)
        row.relative_errors[OURS] = _error(found[-1:], ours(texts[-1:]), tolerance, "the same text alone")
        if encoder_peer.NAME in calls:
            expected = calls[encoder_peer.NAME]()[:, : model.width].reshape(found.shape)
            row.relative_errors[OURS] = _error(found, expected, tolerance, encoder_peer.NAME)
    samplers = {
        name: batched(call, wall_clock, settings.batch_seconds)
        for name, call in calls.items()
        if name not in row.failures
    }
    interleave(row, samplers, settings.rounds, rest=True)
    return row


def _best_call(model: TextEncoder, peer: EncoderPeer, texts: list[str], row: Row) -> Callable[[], Array]:
    def call(batch_size: int) -> Array:
        return peer.run(_tokens(model, texts), batch_size)

    sizes = [size for size in _BATCH_SIZES if size <= len(texts)]
    best = min(sizes, key=lambda size: min(wall_clock(partial(call, size)) for _ in range(3)))
    if len(sizes) > 1:
        row.notes.append(f"{encoder_peer.NAME}: sorted by length, in batches of {best}, which was its fastest")
    return partial(call, best)


def _error(found: Array, expected: Array, tolerance: float, other: str) -> float:
    """The largest difference, over the largest magnitude if that is above 1."""
    error = float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1))
    if not error <= tolerance:
        raise WrongResult(f"the result differs by {error:.3g} from that of {other}")
    return error
