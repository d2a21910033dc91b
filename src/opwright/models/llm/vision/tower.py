"""What the vision towers share: a vision transformer (ViT) over patches, whose weights have llama.cpp's names."""

import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

import opwright as ow
from opwright import Tensor
from opwright.models.formats.derived import Weight
from opwright.models.formats.fields import Fields
from opwright.models.formats.parameters import Array, Linear, Norm, Parameters
from opwright.models.llm.vision.pictures import Levels
from opwright.models.llm.vision.resizing import FILTERS, Resizer
from opwright.models.llm.vision.settings import Settings

S = TypeVar("S", bound=Settings)
_Result = TypeVar("_Result")


class Layout(NamedTuple):
    """How an image will stand in a prompt. It follows from the image's size alone."""

    #: Takes the place of the template's marker. It has a marker for each run of embeddings.
    text: str
    #: The count of all its embeddings.
    tokens: int
    #: The heights and widths that the image is resized to, in turn.
    sizes: tuple[tuple[int, int], ...]


class Run(NamedTuple):
    """Embeddings that follow one another in a prompt."""

    #: [tokens, the language model's width]
    embeddings: Tensor
    #: For M-RoPE: the time, row and column of each token, as [3, tokens], counted from the run's start.
    positions: Array | None = None


class _Layer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    out: Linear
    ffn_norm: Norm
    up: Linear
    down: Linear


class Tower(ABC, Generic[S]):
    """A family is a subclass in `families/`."""

    #: The `model_type`s of config.json, and the `clip.projector_type` of an mmproj file.
    model_types: ClassVar[tuple[str, ...]]
    projector: ClassVar[str]
    #: The token that the chat template writes for an image, and a pattern for all tokens that frame one.
    marker: ClassVar[str]
    framing: ClassVar[str]
    #: Whether embeddings come after their marker. If not, they take its place.
    keeps_marker: ClassVar[bool] = False
    #: Whether the language model lets the tokens of a run see each other.
    bidirectional: ClassVar[bool] = False
    #: Matches the start of the names of its tensors in safetensors.
    prefixes: ClassVar[str]
    #: Patterns for the rest of those names, and what llama.cpp has in their place. They are applied in turn.
    names: ClassVar[Mapping[str, str]]

    @staticmethod
    @abstractmethod
    def from_json(config: Fields, processor: Fields, output_width: int) -> S: ...

    @staticmethod
    @abstractmethod
    def from_gguf(metadata: Fields) -> S: ...

    @abstractmethod
    def layout(self, height: int, width: int, low_detail: bool) -> Layout: ...

    @abstractmethod
    def embed(self, levels: Levels, layout: Layout) -> list[Run]: ...

    @classmethod
    def renamed(cls, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
        """The tower's among a folder's tensors, as an mmproj file has them."""
        found = {}
        for name, tensor in tensors.items():
            if prefix := re.match(cls.prefixes, name):
                name = name[prefix.end() :]
                for pattern, replacement in cls.names.items():
                    name = re.sub(pattern, replacement, name)
                found[name] = tensor
        return found

    def __init__(self, settings: S, weights: Parameters, fallback: bool) -> None:
        self.settings = settings
        self.device = weights.device
        self.fallback = fallback
        self.resize = Resizer(FILTERS[settings.resample])
        self._mean = ow.tensor(255 * np.reshape(settings.mean, (3, 1, 1)), "float32", self.device)
        self._deviation = ow.tensor(255 * np.reshape(settings.deviation, (3, 1, 1)), "float32", self.device)
        kernel = self.patch_kernel(weights).reshape(settings.width, -1)
        # Pad K, since the tensor core GEMM takes only whole 16-byte chunks of it.
        kernel = np.pad(kernel, ((0, 0), (0, -kernel.shape[1] % 16)))
        self._patches = weights.layer(kernel, weights.array("v.patch_embd.bias", settings.width))
        self._layers = [self._read_layer(weights, f"v.blk.{number}") for number in range(settings.layers)]
        self._norm = weights.norm("v.post_ln", settings.width, settings.eps)

    def patch_kernel(self, weights: Parameters, name: str = "v.patch_embd.weight") -> Array:
        return weights.array(name, self.settings.width, 3, self.settings.patch, self.settings.patch)

    def _read_layer(self, weights: Parameters, name: str) -> _Layer:
        width = self.settings.width
        ffn = self.settings.ffn
        if f"{name}.attn_qkv.weight" in weights:
            qkv = weights.linear(f"{name}.attn_qkv", 3 * width, width, narrow=True)
        else:
            qkv = weights.linear([f"{name}.attn_{part}" for part in "qkv"], width, width, narrow=True)
        up, down = f"{name}.ffn_up", f"{name}.ffn_down"
        if weights.peek(f"{up}.weight").shape == (width, ffn) != (ffn, width):  # older mmproj files swap the two
            up, down = down, up
        return _Layer(
            weights.norm(f"{name}.ln1", width, self.settings.eps),
            qkv,
            weights.linear(f"{name}.attn_out", width, width, narrow=True),
            weights.norm(f"{name}.ln2", width, self.settings.eps),
            weights.linear(up, ffn, width, narrow=True),
            weights.linear(down, width, ffn, narrow=True),
        )

    def compiled(self, method: Callable[..., _Result], **options: Any) -> Callable[..., _Result]:
        """One of its own methods. With no cycle, a tower that is dropped frees its weights at once."""
        weak: Any = weakref.WeakMethod(method)

        def tower(*tensors: Tensor) -> Any:
            return weak()(*tensors)

        return ow.compile(tower, fallback=self.fallback, precision="accurate", **options)

    def uploaded(self, levels: Tensor) -> Tensor:
        """A contiguous copy on the tower's device."""
        return ow.tensor(np.ascontiguousarray(levels.numpy()), device=self.device)

    def normalised(self, levels: Tensor) -> Tensor:
        """Of [..., 3, height, width]."""
        return (levels.astype("float32") - self._mean) / self._deviation

    def hidden_state(self, patches: Tensor, places: Tensor, rotate: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """From normalised [count, 3, patch, patch] and their position embeddings to [count, width].

        `rotate` applies RoPE to [count, heads, dim].
        """
        count = patches.shape[0]
        heads = self.settings.heads
        flat = patches.reshape(count, 3 * self.settings.patch**2)
        flat = ow.pad(flat, ((0, 0), (0, self._patches.weight.shape[1] - flat.shape[1])))
        x = self._patches(flat) + places
        for layer in self._layers:
            qkv = layer.qkv(layer.attention_norm(x)).reshape(count, 3, heads, self.settings.width // heads)
            q, k, v = qkv.transpose(1, 0, 2, 3)
            if rotate:
                q, k = rotate(q), rotate(k)
            mixed = ow.attention(*(each.transpose(1, 0, 2) for each in (q, k, v)))
            x = x + layer.out(mixed.transpose(1, 0, 2).reshape(x.shape))
            x = x + layer.down(ow.gelu(layer.up(layer.ffn_norm(x)), self.settings.activation))
        return self._norm(x)
