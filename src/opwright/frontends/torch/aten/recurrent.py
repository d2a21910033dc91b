"""Recurrent layers. Dynamo leaves `nn.LSTM` and its kin to eager mode unless its setting `allow_rnn` is on."""

from collections.abc import Callable, Sequence
from typing import Any

import opwright as ow
from opwright import Tensor
from opwright.frontends.torch.aten.table import Unsupported, translates


def _stack_of(name: str, **options: Any) -> Callable[..., tuple[Tensor, ...]]:
    def translation(
        x: Tensor,
        first: Tensor | Sequence[Tensor],
        weights: Sequence[Tensor],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        directions = 1 + bidirectional
        count = 4 if has_biases else 2
        if dropout and train:
            raise Unsupported("with dropout")
        if len(weights) != layers * directions * count:
            raise Unsupported("with a projection")
        states = [first] if isinstance(first, Tensor) else first
        last = []
        for at in range(0, layers * directions, directions):
            own = weights[at * count : (at + directions) * count]
            terms = [ow.stack(own[term::count]) if term < count else None for term in range(4)]
            starts = [state[at : at + directions] for state in states]
            x, *ends = getattr(ow, name)(x, *terms, *starts, batch_first=batch_first, **options)
            last.append(ends)
        return x, *(ow.concatenate(list(each)) for each in zip(*last))

    return translation


translates("lstm.input")(_stack_of("lstm"))
translates("gru.input")(_stack_of("gru"))
translates("rnn_tanh.input")(_stack_of("rnn"))
translates("rnn_relu.input")(_stack_of("rnn", activations=("relu",)))
