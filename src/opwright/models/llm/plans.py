"""A network's forward pass as compiled functions.

A prompt runs as a compiled call for each layer. Layers that are alike then share a plan, so a new length traces two or
three layers and not all. Weights are arguments, so no plan keeps a packed copy of them. Decoding has no time for so
many calls, and inlines them into one plan.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import State, Tensor
from opwright.models.llm.architecture import Architecture
from opwright.models.llm.blocks.layer import Layer, Weights
from opwright.models.llm.cache import Cache
from opwright.models.llm.network import Network
from opwright.models.llm.step import Layout, Step, narrowed_inputs

#: The most decode steps that are queued at once.
MOST_AHEAD = 16
_LAYOUTS_KEPT = 64


class Head(Protocol):
    """Chooses tokens on the device. It is hashable, and each value of it gets plans of its own."""

    @property
    def columns(self) -> int: ...

    def __call__(self, logits: Tensor, random: Tensor, *arguments: Any) -> Tensor:
        """[sequences, columns] of integers that fit a uint32, with the tokens first."""


class Output(NamedTuple):
    """What a step gives: nothing, the normed hidden states, the logits or a head's choice."""

    kind: Literal["hidden", "logits"] | Head | None = None
    #: For every row, or only for each sequence's last token.
    every: bool = False


#: Embeddings that replace the rows from one on.
Insert = tuple[int, Tensor]


class Forward:
    def __init__(self, network: Network, cache: Cache) -> None:
        architecture = network.architecture
        self.compiled = partial(_compiled, network)
        self._network = network
        self._cache = cache
        self._embed = self.compiled(partial(architecture.embed, weights=network.ends))
        self._layer_inputs = self.compiled(architecture.layer_inputs)
        self._has_layer_inputs = type(architecture).layer_inputs is not Architecture.layer_inputs
        self._prompt_depth = architecture.prompt_depth
        self._narrowed_inputs = self.compiled(narrowed_inputs)
        self._finish = self.compiled(partial(_finish, architecture))
        self._layers = lru_cache(_LAYOUTS_KEPT)(partial(_compiled_layers, network))

    def __call__(
        self,
        layout: Layout,
        output: Output,
        feed: Tensor,
        tables: Tensor,
        arguments: Sequence[Any] = (),
        inserts: Sequence[Insert] = (),
        tokens: Tensor | None = None,
    ) -> Tensor:
        """`tokens` stand in for those of the feed."""
        network = self._network
        tokens = feed[: layout.rows] if tokens is None else tokens
        x = self._embed(tokens)
        for row, embeddings in inserts:
            x = ow.concatenate([x[:row], embeddings.to(x.device), x[row + len(embeddings) :]])
        inputs = self._layer_inputs(x, tokens, network.ends) if self._has_layer_inputs else None
        last = None if output.every or layout.decodes else self._prompt_depth - 1
        device = None
        layers = self._layers(layout)
        for number in range(self._prompt_depth if output.kind is None else len(layers)):
            if number - 1 == last:
                feed, tables, inputs = self._narrowed_inputs(layout, feed, tables, inputs)
                layers = self._layers(layout.narrowed)
            if network.devices[number] is not device:
                device = network.devices[number]
                x, feed, tables = x.to(device), feed.to(device), tables.to(device)
            own = None if inputs is None else inputs[:, number].to(device)
            state = self._cache.state_of(number)
            x = layers[number](x, network.layer_weights(number), state, feed, tables, number == last, own)
        if output.kind is None:
            return x  # type: ignore[no-any-return]
        result: Tensor = self._finish(x, network.ends, output.kind, feed[-len(x) :], arguments)
        return result


class DecodeQueue:
    """Decode steps that are queued ahead. Each leaves its tokens on the device for the next.

    It closes over the cache's states, so it serves until the cache grows.
    """

    def __init__(self, forward: Forward, layout: Layout, head: Head, feed_size: int, tables: Tensor) -> None:
        device = tables.device

        def zeros(*shape: int) -> State:
            return State(ow.tensor(np.zeros(shape, np.uint32), device=device))

        own_tables = State(tables)  # at a fixed address, attention reads them sooner than it does an argument
        turn = zeros(1)
        feeds = zeros(MOST_AHEAD, feed_size)
        chosen = zeros(MOST_AHEAD + 1, layout.rows, head.columns)

        def fill(new_feeds: Tensor) -> None:
            turn.assign(0)
            feeds.assign(new_feeds)
            chosen.assign(new_feeds[0, : layout.rows, None])

        def decode(*arguments: Any) -> None:
            following = turn.value + 1
            feed, before = (ow.gather(state.value, turn.value, mode="zero")[0] for state in (feeds, chosen))
            choice = forward(layout, Output(head), feed, own_tables.value, arguments, tokens=before[:, 0])
            ow.write_rows(chosen, choice.to(device)[None], following, mode="drop")
            turn.assign(following)

        self._chosen = chosen
        self._tables = own_tables
        self._tables_source = tables
        self._fill = forward.compiled(fill)
        self._decode = forward.compiled(decode)

    def run(
        self, feeds: NDArray[np.uint32], steps: int, tables: Tensor, arguments: Sequence[Any]
    ) -> NDArray[np.uint32]:
        """[steps, sequences, columns]. Only the first feed has tokens. The device idles until they are uploaded."""
        if tables is not self._tables_source:
            self._tables.assign(tables)
            self._tables_source = tables
        self._fill(ow.tensor(feeds, device=tables.device))
        for _ in range(steps):
            self._decode(*arguments)
        return self._chosen.value.numpy()[1 : 1 + steps]


def _compiled(network: Network, function: Callable[..., Any]) -> Any:
    result = ow.compile(function, fallback=network.fallback, precision=network.precision)
    result.fallbacks = network.reasons
    return result


def _compiled_layers(network: Network, layout: Layout) -> list[Any]:
    """The layout is bound, since to compare it again for each layer takes as long as a small layer does."""
    layers = network.architecture.layers
    alike = {layer: _compiled(network, partial(_layer, layer, network.dtype, layout)) for layer in set(layers)}
    return [alike[layer] for layer in layers]


def _layer(
    layer: Layer,
    dtype: str,
    layout: Layout,
    x: Tensor,
    weights: Weights,
    state: Sequence[State],
    feed: Tensor,
    tables: Tensor,
    narrows: bool,
    layer_input: Tensor | None,
) -> Tensor:
    return layer.forward(x, weights, Step(layout, feed, tables, dtype, narrows, layer_input), state)


def _finish(
    architecture: Architecture, x: Tensor, weights: Weights, kind: str | Head, random: Tensor, arguments: Sequence[Any]
) -> Tensor:
    hidden = architecture.hidden(x, weights)
    if kind == "hidden":
        return hidden
    logits = architecture.logits(hidden, weights)
    return logits if isinstance(kind, str) else kind(logits, random.to(logits.device), *arguments)
