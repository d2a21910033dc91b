"""A causal language model as an encoder. Its own layers run on packed tokens, with no KV cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import opwright as ow
from opwright import State, Tensor
from opwright.errors import ModelError
from opwright.models.encoders.batching import PACKED_SIZES, Batch, batch_tokens, in_batches
from opwright.models.encoders.modules import Head
from opwright.models.encoders.parts import Options, Run
from opwright.models.encoders.pooling import pool
from opwright.models.formats.derived import Weight, in_float32
from opwright.models.formats.encodings import FLOATS
from opwright.models.formats.parameters import Linear
from opwright.models.llm.blocks.layer import Layer, Weights
from opwright.models.llm.checkpoint import Checkpoint
from opwright.models.llm.loading import load_network
from opwright.models.llm.placing import Placement
from opwright.models.llm.step import Step


class _WholeTexts(Step):
    """A step that holds all the tokens of each text, so its keys and values are not kept."""

    def __init__(self, batch: Batch, dtype: str) -> None:
        self.dtype = dtype
        self.positions = batch.positions
        self._batch = batch
        self._wanted = None

    def write(self, states: Sequence[State], parts: Sequence[Tensor], window: int | None) -> list[Tensor]:
        return list(parts)

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, window: int | None, **options: Any) -> Tensor:
        """Padding comes after a text, so none of its tokens sees any."""
        padded = (self._batch.padded(part).transpose(0, 2, 1, 3) for part in (q, keys, values))
        return self._batch.packed(ow.attention(*padded, causal=True, window=window, **options).transpose(0, 2, 1, 3))


class Decoder:
    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        architecture = checkpoint.architecture
        if architecture.long_from:
            raise ModelError(f"{checkpoint.path}: LongRoPE is not supported in an encoder")
        placement = Placement.checked([options.device], None, False, options.fallback)
        dtype = None if options.dtype == "float32" else options.dtype
        self._network, _ = load_network(checkpoint, placement, options.quantize, dtype)
        self.width = architecture.width
        self.vocabulary = architecture.vocabulary
        self.trained_length = self.most_length = architecture.context
        self.is_quantized = any(weight.dtype.name not in FLOATS for weight in self._network.weights.values())

    def logit_difference(self, matrix: Weight, first: int, second: int | None) -> Head:
        """The score is one row's logit at the last token, less any other's."""
        if matrix.shape[1:] != (self.width,):
            raise ModelError(f"{matrix.where} has shape {matrix.shape}, but the settings call for rows of {self.width}")
        rows = in_float32(matrix)
        weight = rows.read(first, first + 1) - (0 if second is None else rows.read(second, second + 1))
        device = self._network.ends["norm"].device
        linear = Linear(ow.tensor(weight, device=device), ow.tensor(np.zeros(1, np.float32), device=device))
        return Head(("lasttoken",), 1, [linear])

    def with_head(self, head: Head) -> Run:
        """Each layer is a compiled call with its weights as arguments, so layers that are alike share their plans."""
        network = self._network
        architecture = network.architecture
        dynamic = (*PACKED_SIZES, ("tokens", None))
        compiled = partial(ow.compile, dynamic=dynamic, fallback=network.fallback, precision=network.precision)
        alike = {layer: compiled(partial(_layer, layer, network.dtype)) for layer in set(architecture.layers)}
        layers = [alike[layer] for layer in architecture.layers]
        embed = compiled(lambda *batch: architecture.embed(Batch(*batch).ids, network.ends))

        @compiled
        def finish(tokens: Tensor, rows: Tensor, spans: Tensor, x: Tensor) -> Tensor:
            return head(pool(architecture.hidden(x, network.ends), Batch(tokens, rows, spans), head.pooling))

        def encode(*batch: Tensor) -> Tensor:
            x = embed(*(each.to(network.ends["embedding"].device) for each in batch))
            for number, (layer, device) in enumerate(zip(layers, network.devices)):
                x = layer(*(each.to(device) for each in (*batch, x)), network.layer_weights(number))
            result: Tensor = finish(*(each.to(network.ends["norm"].device) for each in (*batch, x)))
            return result

        return partial(in_batches, encode, network.devices[0], batch_tokens(network.devices[0]))


def _layer(
    layer: Layer, dtype: str, tokens: Tensor, rows: Tensor, spans: Tensor, x: Tensor, weights: Weights
) -> Tensor:
    return layer.forward(x, weights, _WholeTexts(Batch(tokens, rows, spans), dtype), ())
