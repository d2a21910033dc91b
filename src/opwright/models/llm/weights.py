"""Finds each weight of a language model among a file's tensors, and refuses any tensor that is left over.

Matrices are [outputs, inputs]. In memory a weight is laid out as GGUF has it, so `convert` only has to round it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from opwright.errors import ModelError
from opwright.models.formats.derived import Weight, changed, expert_rows, sliced, stacked
from opwright.models.formats.encodings import ENCODINGS, FLOATS

Shape = tuple[int, ...]


class _MissingError(ModelError):
    """A file lacks a tensor."""


@dataclass(frozen=True)
class Tensors:
    """A file's tensors whose names have a prefix, such as a layer's."""

    stored: Mapping[str, Weight]
    path: Path
    #: The full names of those that have been taken.
    taken: set[str]
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.stored

    def within(self, prefix: str) -> "Tensors":
        return replace(self, prefix=prefix)

    def take(self, name: str, shape: Shape) -> Weight:
        """With `{}` in the name there is a tensor for each expert, and they are stacked."""
        if "{}" in name:
            return stacked([self.take(name.format(number), shape[1:]) for number in range(shape[0])])
        if name not in self:
            raise _MissingError(f"{self.path} lacks tensor {self.prefix + name!r}")
        tensor = self.stored[self.prefix + name]
        if tensor.shape != shape and tensor.dtype in FLOATS and _squeezed(tensor.shape) == _squeezed(shape):
            tensor = changed(tensor, lambda data: data.reshape(shape), shape)
        if tensor.shape != shape:
            raise ModelError(f"{tensor.where} has shape {tensor.shape}, but the settings call for {shape}")
        self.taken.add(self.prefix + name)
        return tensor


def _squeezed(shape: Shape) -> Shape:
    """Files differ in the axes of extent 1 that they keep, as in a depthwise convolution's weight."""
    return tuple(extent for extent in shape if extent != 1)


#: A tensor's name, or a function that makes a weight of other tensors and gives None if they are not there.
Source = str | Callable[[Tensors], Weight | None]


class Slot(NamedTuple):
    """A weight that a model needs, and where each format keeps it.

    Of a tuple of sources the first that is there counts, and `convert` writes GGUF's first. Slots that name the same
    tensor, such as a fused QKV, take its rows in turn.
    """

    name: str
    in_gguf: str | tuple[Source, ...]
    in_safetensors: Source | tuple[Source, ...]
    shape: Shape
    required: bool = True
    #: False for a bias that config.json rules out. transformers would drop it, so it must be zero.
    declared: bool = True
    #: Never rounded: a router, or another small weight whose errors cost much.
    exact: bool = False
    #: The share of it that one token reads.
    used: float = 1.0
    #: Turns the safetensors weight into GGUF's layout. It keeps the shape.
    to_gguf: Callable[[Weight], Weight] | None = None

    @property
    def is_matrix(self) -> bool:
        """Whether it may be rounded."""
        return len(self.shape) > 1 and not self.exact and not self.name.endswith("_bias")

    def sources(self, is_gguf: bool) -> tuple[Source, ...]:
        sources = self.in_gguf if is_gguf else self.in_safetensors
        return sources if isinstance(sources, tuple) else (sources,)


def projection(
    name: str,
    in_gguf: str | tuple[str, ...],
    in_safetensors: str | tuple[str, ...],
    shape: Shape,
    biased: bool = False,
    *,
    to_gguf: Callable[[Weight], Weight] | None = None,
) -> Iterator[Slot]:
    """A matrix, and its bias, which is zero unless it is stored. The names lack `.weight` and `.bias`."""

    def named(stems: str | tuple[str, ...], suffix: str) -> tuple[str, ...]:
        return tuple(stem + suffix for stem in ([stems] if isinstance(stems, str) else stems))

    yield Slot(name, named(in_gguf, ".weight"), named(in_safetensors, ".weight"), shape, to_gguf=to_gguf)
    biases = named(in_gguf, ".bias"), named(in_safetensors, ".bias")
    yield Slot(f"{name}_bias", *biases, shape[:-1], required=False, declared=biased, to_gguf=to_gguf)


def find_weights(slots: Sequence[Slot], tensors: Tensors, is_gguf: bool) -> dict[str, Weight]:
    """The weights of one layer, or those outside the layers."""
    weights = {}
    for slot in slots:
        if (weight := _found(slot, slots, tensors, is_gguf)) is None:
            continue
        if weight.dtype not in FLOATS and (len(weight.shape) == 1 or ENCODINGS[weight.dtype].block_size == 1):
            raise ModelError(f"{weight.where} has dtype {weight.dtype}, which is not supported there")
        if is_gguf or slot.declared:
            weights[slot.name] = slot.to_gguf(weight) if slot.to_gguf and not is_gguf else weight
        elif weight.read().any():  # transformers would drop it, and llama.cpp would add it
            raise ModelError(
                f"{weight.where} is not zero, but config.json (model_type, attention_bias, mlp_bias) "
                "gives this model no such bias"
            )
    return weights


def _found(slot: Slot, slots: Sequence[Slot], tensors: Tensors, is_gguf: bool) -> Weight | None:
    sources = slot.sources(is_gguf)
    for source in sources:
        if not isinstance(source, str):
            with nullcontext() if slot.required else suppress(_MissingError):
                if weight := source(tensors):
                    return weight
        elif source.format(0) in tensors:
            return _share(slot, [each for each in slots if source in each.sources(is_gguf)], tensors, source)
    if not slot.required:
        return None
    name = next((source.format(0) for source in sources if isinstance(source, str)), slot.name)
    raise ModelError(f"{tensors.path} lacks tensor {tensors.prefix + name!r}")


def _share(slot: Slot, sharers: Sequence[Slot], tensors: Tensors, name: str) -> Weight:
    """A slot's rows of a tensor. Those of a stack of experts lie along its second axis."""
    if len(sharers) == 1:
        return tensors.take(name, slot.shape)
    axis = int(len(slot.shape) == 3)
    rows = [each.shape[axis] for each in sharers]
    whole = tensors.take(name, (*slot.shape[:axis], sum(rows), *slot.shape[axis + 1 :]))
    start = sum(rows[: sharers.index(slot)])
    stop = start + slot.shape[axis]
    if axis:
        return expert_rows(whole, slice(start, stop))
    return sliced(whole, start, stop)
