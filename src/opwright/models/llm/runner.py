"""One sequence of tokens in a KV cache, and the compiled calls that extend it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import Device, State, Tensor
from opwright.models.llm.architectures.llama import LayerCache, Llama, Weights

Cache = Sequence[LayerCache]

#: Tokens run in calls of these sizes, padded up, so that a few plans serve every prompt.
_BUCKETS = (1, 16, 32, *range(64, 513, 64))
_LEAST_CAPACITY = 512
#: A call's integers start with the cache's new length, the place of the last real token, and random bits.
_HEADER = 4
#: Decode steps that are queued at once, and the longest that a token may wait to be shown because of that.
_MOST_AHEAD = 16
_AHEAD_SECONDS = 0.01


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


class Context:
    def __init__(self, network: Llama, device: Device, cache_dtype: str) -> None:
        self._network = network
        self._device = device
        self._dtype = cache_dtype
        self._cache: Cache = []
        self._capacity = 0
        self._ends = _compile_ends(network)
        # For steps that are queued ahead: whose turn it is, their feeds, and the token that each takes.
        shapes = ((1,), (_MOST_AHEAD, _HEADER + 2), (_MOST_AHEAD + 1,))
        self._queue = [State(ow.tensor(np.zeros(shape, np.uint32), device=device)) for shape in shapes]
        self._fill_queue = _compiled(network, partial(_fill_queue, self._queue))
        #: The tokens in the cache. Lower it to forget the rest.
        self.length = 0

    def reserve(self, capacity: int) -> None:
        """Make room for this many tokens. The cache doubles, so that few plans are ever made again."""
        if capacity <= self._capacity:
            return
        config = self._network.config
        capacity = max(capacity, min(max(_LEAST_CAPACITY, 1 << (capacity - 1).bit_length()), config.context))
        zeros = (ow.tensor(0, self._dtype, self._network.device_of(layer)) for layer in range(config.layers))
        empties = (ow.broadcast_to(zero, (config.kv_heads, capacity, config.head_dim)) for zero in zeros)
        cache = [(ow.State(empty), ow.State(empty)) for empty in empties]
        if self.length:
            for new, old in zip(sum(cache, ()), sum(self._cache, ())):
                positions = ow.arange(self.length, dtype="int32", device=new.device)
                ow.write_rows(new, old.value[:, : self.length], positions, axis=1, mode="drop")
        self.step, self.whole_step, self.decode = _compile(self._network, self._ends, cache, *self._queue)
        self._cache = cache  # no call comes between these, so Ctrl-C cannot leave them at odds
        self._capacity = capacity

    def next_token(self, tokens: Sequence[int], sampling: Sampling, random: int = 0) -> int:
        """Add tokens, and choose the one after them on the device."""
        for feed, _ in self._feeds(tokens, random):
            token = self.step(feed, sampling)
        return int(token.item())

    def continuation(
        self, tokens: Sequence[int], sampling: Sampling, randoms: Iterator[int], count: int
    ) -> Iterator[int]:
        """Add tokens, and yield the `count` that follow."""
        if count:
            yield (token := self.next_token(tokens, sampling, next(randoms)))
            yield from self.following(token, sampling, randoms, count - 1)

    def following(
        self, token: int, sampling: Sampling, randoms: Iterator[int], count: int, most_ahead: int = _MOST_AHEAD
    ) -> Iterator[int]:
        """Add a token, and then each that is chosen, until `count` have been chosen.

        Each step leaves its token on the device for the next, so several are queued before any is read and the device
        never waits for the host. The cache may thus hold a few tokens more than the caller has taken.
        """
        ahead = 1
        while count > 0:
            ahead = min(ahead, count)
            start = perf_counter()
            self.reserve(self.length + ahead)
            feeds = np.zeros(self._queue[1].shape, np.uint32)
            feeds[:ahead] = [(at + 1, 0, next(randoms), 0, 0, at) for at in range(self.length, self.length + ahead)]
            feeds[0, _HEADER] = token
            self._fill_queue(ow.tensor(feeds, device=self._device))
            for _ in range(ahead):
                self.decode(sampling)
            chosen = self._queue[2].value.numpy()[1 : 1 + ahead].tolist()
            self.length = self.length + ahead
            count = count - ahead
            token = chosen[-1]
            ahead = max(1, min(most_ahead, int(_AHEAD_SECONDS * ahead / (perf_counter() - start))))
            yield from chosen

    def logits(self, tokens: Sequence[int]) -> NDArray[Any]:
        """Add tokens, and return the logits after each."""
        out = np.empty((len(tokens), self._network.config.vocabulary), np.float32)
        done = 0
        for feed, count in self._feeds(tokens, 0):
            out[done : done + count] = self.step(feed, None)[:count].numpy()
            done += count
        return out

    def _feeds(self, tokens: Sequence[int], random: int) -> Iterator[tuple[Tensor, int]]:
        self.reserve(self.length + len(tokens))
        for start in range(0, len(tokens), _BUCKETS[-1]):
            chunk = tokens[start : start + _BUCKETS[-1]]
            yield self.feed(chunk, random), len(chunk)
            self.length += len(chunk)

    def feed(self, chunk: Sequence[int], random: int = 0) -> Tensor:
        """The argument of `step`. Padding tokens come after the real ones, so no real one sees them."""
        size = next(size for size in _BUCKETS if size >= len(chunk))
        header = (self.length + size, len(chunk) - 1, random, 0)
        padding = [0] * (size - len(chunk))
        numbers = [*header, *chunk, *padding, *range(self.length, self.length + size)]
        return ow.tensor(np.array(numbers, np.uint32), device=self._device)


def _compiled(network: Llama, function: Callable[..., Any]) -> Any:
    result = ow.compile(function, fallback=network.fallback, precision=network.precision)
    result.fallbacks = network.reasons
    return result


def _fill_queue(queue: Sequence[State], new_feeds: Tensor) -> None:
    """The device idles until this is queued, so it takes one upload and one call. The first feed has its token."""
    turn, feeds, chosen = queue
    turn.assign(0)
    feeds.assign(new_feeds)
    chosen.assign(new_feeds[0, _HEADER])


def _compile_ends(network: Llama) -> tuple[Any, Any]:
    """What comes before the layers and after them. Neither depends on the cache."""

    def finish(x: Tensor, weights: Weights, random: Tensor, sampling: Sampling | None) -> Tensor:
        logits = network.logits(x, weights)
        if sampling is None:
            return logits
        if sampling.temperature == 0:
            return ow.argmax(logits, axis=-1)
        return ow.sample(logits, random.to(logits.device), **sampling._asdict())

    return _compiled(network, network.embed), _compiled(network, finish)


def _compile(
    network: Llama, ends: tuple[Any, Any], cache: Cache, turn: State, feeds: State, chosen: State
) -> tuple[Any, Any, Any]:
    """The step for a prompt, that step as one compiled function, and the step that decodes.

    A prompt runs as a compiled call for each layer. Layers that are alike then share a plan, so a new length traces two
    or three layers and not all. Weights are arguments, so no plan keeps a packed copy of them. Decoding has no time
    for so many calls, and inlines them into one plan.
    """
    embed, finish = ends
    layer = _compiled(network, network.layer)

    def run(feed: Tensor, tokens: Tensor, sampling: Sampling | None) -> Tensor:
        x = embed(tokens)
        random = feed[2:3]
        device = None
        for number, weights in enumerate(network.layers):
            if network.device_of(number) is not device:
                device = network.device_of(number)
                x, feed = x.to(device), feed.to(device)
                positions, length = feed[-len(tokens) :], feed[0]
            only_last = sampling is not None and len(tokens) > 1 and number == len(cache) - 1
            window = network.config.sliding_windows[number]
            x = layer(x, weights, window, positions, length, cache[number], feed[1:2] if only_last else None)
        result: Tensor = finish(x, network.head, random, sampling)
        return result

    def step(feed: Tensor, sampling: Sampling | None) -> Tensor:
        return run(feed, feed[_HEADER:].reshape(2, -1)[0], sampling)

    def decode(sampling: Sampling) -> None:
        following = turn.value + 1
        feed, token = (ow.gather(state.value, turn.value, mode="zero")[0] for state in (feeds, chosen))
        ow.write_rows(chosen, run(feed, token[None], sampling).to(chosen.device), following, mode="drop")
        turn.assign(following)

    return step, _compiled(network, step), _compiled(network, decode)
