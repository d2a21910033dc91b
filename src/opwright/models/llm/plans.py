"""A network's forward pass as compiled functions.

A prompt runs as a compiled call for each layer. Layers that are alike then share a plan, so a new length traces two or
three layers and not all. Weights are arguments, so no plan keeps a packed copy of them. Decoding has no time for so
many calls, and inlines them into one plan.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import Device, State, Tensor
from opwright.models.llm.architecture import Architecture
from opwright.models.llm.blocks.layer import Layer, Weights
from opwright.models.llm.cache import Cache
from opwright.models.llm.network import Network
from opwright.models.llm.sampling import Head
from opwright.models.llm.step import Layout, Step, narrowed_inputs

#: The most decode steps that are queued at once.
MOST_AHEAD = 16


class Output(NamedTuple):
    """What a step gives: nothing, the normed hidden states, the logits or a head's choice."""

    kind: Literal["hidden", "logits"] | Head | None = None
    #: For every row, or only for each sequence's last token.
    every: bool = False
    #: If set, only for so many of the first sequences.
    first: int | None = None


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
        self._stages: dict[object, Any] = {}
        #: A layer is given a layout's number, since to compare the layout again takes as long as a small layer does.
        self._numbers: dict[Layout, int] = {}
        layers = architecture.layers
        alike = {layer: self.compiled(partial(_layer, layer, network.dtype, self._numbers)) for layer in set(layers)}
        self._layers = [alike[layer] for layer in layers]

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
        layers = self._layers
        which = self._numbers.setdefault(layout, len(self._numbers))
        for number in range(self._prompt_depth if output.kind is None else len(layers)):
            if number - 1 == last:
                feed, tables, inputs = self._narrowed_inputs(layout, feed, tables, inputs)
                which = self._numbers.setdefault(layout.narrowed, len(self._numbers))
            if network.devices[number] is not device:
                device = network.devices[number]
                x, feed, tables = x.to(device), feed.to(device), tables.to(device)
            own = None if inputs is None else inputs[:, number].to(device)
            state = self._cache.state_of(number)
            x = layers[number](which, x, network.layer_weights(number), state, feed, tables, number == last, own)
        if output.kind is None:
            return x  # type: ignore[no-any-return]
        random = feed[-len(x) :] if isinstance(output.kind, Head) else None
        result: Tensor = self._finish(x[: output.first], network.ends, output.kind, random, arguments)
        return result

    def stage(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that closes over nothing, compiled."""
        if function not in self._stages:
            self._stages[function] = self.compiled(function)
        return self._stages[function](*arguments)


class Queued(NamedTuple):
    """What a run of decode steps will have given."""

    #: [`MOST_AHEAD`, sequences, columns]. The steps' choices come first.
    choices: Tensor
    #: Those of the last step, from which another run can go on before the host has seen them.
    tokens: Tensor


class DecodeQueue:
    """Decode steps that are queued ahead. Each leaves its tokens on the device for the next.

    A `fused` head is part of the step's plan. Without one the queue serves any head, as a few more calls a step.
    It closes over the cache's states, so it serves until the cache grows.
    """

    def __init__(self, forward: Forward, layout: Layout, fused: Head | None, feed_size: int, tables: Tensor) -> None:
        device = tables.device
        own_tables = State(tables)  # at a fixed address, attention reads them sooner than it does an argument
        turn = _zeros(device, 1)
        feeds = _zeros(device, MOST_AHEAD, feed_size)
        tokens = _zeros(device, layout.rows)
        chosen = {fused.columns: _zeros(device, MOST_AHEAD, layout.rows, fused.columns)} if fused else {}

        def fill(new_feeds: Tensor, new_tokens: Tensor | None) -> None:
            turn.assign(0)
            feeds.assign(new_feeds)
            tokens.assign(new_feeds[0, : layout.rows] if new_tokens is None else new_tokens)

        def decode(*arguments: Any) -> tuple[Tensor, Tensor] | None:
            feed = ow.gather(feeds.value, turn.value, mode="zero")[0]
            result = forward(layout, Output(fused or "logits"), feed, own_tables.value, arguments, tokens=tokens.value)
            if not fused:
                return result, feed[-layout.rows :].to(result.device)
            _record(result, chosen[fused.columns], tokens, turn)
            return None

        self._is_fused = fused is not None
        self._stage = forward.stage
        self._chosen = chosen
        self._tokens = tokens
        self._turn = turn
        self._tables = own_tables
        self._tables_source = tables
        self._fill = forward.compiled(fill)
        self._decode = forward.compiled(decode)

    def run(
        self,
        feeds: NDArray[np.uint32],
        tokens: Tensor | None,
        steps: int,
        tables: Tensor,
        head: Head,
        arguments: Sequence[Any],
    ) -> Queued:
        """Queue the steps. The first takes `tokens`, or else those of its feed."""
        if tables is not self._tables_source:
            self._tables.assign(tables)
            self._tables_source = tables
        if head.columns not in self._chosen:
            self._chosen[head.columns] = _zeros(tables.device, MOST_AHEAD, *self._tokens.shape, head.columns)
        chosen = self._chosen[head.columns]
        self._fill(ow.tensor(feeds, device=tables.device), tokens)
        for _ in range(steps):
            if self._is_fused:
                self._decode(*arguments)
            else:
                choice = head(*self._decode(), *arguments, run=self._stage)
                self._stage(_record, choice, chosen, self._tokens, self._turn)
        return Queued(*self._stage(_copies, chosen, self._tokens))


def _copies(*states: State) -> list[Tensor]:
    return [ow.copy(state.value) for state in states]


def _zeros(device: Device, *shape: int) -> State:
    return State(ow.tensor(np.zeros(shape, np.uint32), device=device))


def _record(choice: Tensor, chosen: State, tokens: State, turn: State) -> None:
    choice = choice.to(chosen.device)
    ow.write_rows(chosen, choice[None], turn.value, mode="drop")
    tokens.assign(choice[:, 0])
    turn.assign(turn.value + 1)


def _compiled(network: Network, function: Callable[..., Any]) -> Any:
    result = ow.compile(function, fallback=network.fallback, precision=network.precision)
    result.fallbacks = network.reasons
    return result


def _layer(
    layer: Layer,
    dtype: str,
    layouts: Iterable[Layout],
    which: int,
    x: Tensor,
    weights: Weights,
    state: Sequence[State],
    feed: Tensor,
    tables: Tensor,
    narrows: bool,
    layer_input: Tensor | None,
) -> Tensor:
    return layer.forward(x, weights, Step(list(layouts)[which], feed, tables, dtype, narrows, layer_input), state)


def _finish(
    architecture: Architecture, x: Tensor, weights: Weights, kind: str | Head, random: Any, arguments: Sequence[Any]
) -> Tensor:
    hidden = architecture.hidden(x, weights)
    if kind == "hidden":
        return hidden
    logits = architecture.logits(hidden, weights)
    return logits if isinstance(kind, str) else kind(logits, random.to(logits.device), *arguments)
