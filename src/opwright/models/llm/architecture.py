"""What every language model has, and the registry of architectures. docs/architectures.md shows how to add one."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from typing import ClassVar

import opwright as ow
from opwright import Tensor
from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.verdicts import KeyTable
from opwright.models.llm import architectures
from opwright.models.llm.blocks.layer import Layer, Weights, linear
from opwright.models.llm.blocks.products import looked_up
from opwright.models.llm.settings import Settings
from opwright.models.llm.state import Shared
from opwright.models.llm.weights import Slot, projection

MAX_LAYERS = 1024
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_CLASSES: list[type["Architecture"]] = []


class Architecture(ABC):
    """A model's settings, its weights' names and its forward pass. It holds no weights.

    A subclass in `architectures/` that sets `model_types` is found by itself.
    """

    #: Its `model_type`s in config.json, and those of the multimodal models that hold it as their `text_config`.
    model_types: ClassVar[list[str]] = []
    wrappers: ClassVar[list[str]] = []
    #: Its `general.architecture` in GGUF.
    gguf_name: ClassVar[str]
    #: What transformers takes for keys that config.json lacks.
    defaults: ClassVar[dict[str, object]] = {}
    #: Verdicts on the keys that it does not read, where those of keys.py are missing or do not hold.
    keys: ClassVar[KeyTable] = KeyTable()
    #: Patterns and their replacements, which bring other spellings of safetensors names to the usual one.
    renames: ClassVar[tuple[tuple[str, str], ...]] = ()
    #: The weights, such as "o_bias", that llama.cpp has no place for.
    unconvertible: ClassVar[tuple[str, ...]] = ()
    #: Whether its activations pass 65,504. Then they stay float32 beside float16 weights.
    overflows_float16: ClassVar[bool] = False

    embedding_scale = 1.0
    logit_scale = 1.0
    logit_softcap: float | None = None
    #: With LongRoPE, the length past which a sequence takes the long factors at all its positions.
    long_from: int | None = None
    #: Whether a token has three positions, for M-RoPE.
    has_sections = False

    def __init_subclass__(cls) -> None:
        if "model_types" in vars(cls):
            _CLASSES.append(cls)

    def __init__(self, settings: Settings) -> None:
        self.depth = settings.integer("num_hidden_layers", "block_count", most=MAX_LAYERS)
        self.width = settings.integer("hidden_size", "embedding_length")
        self.context = settings.integer("max_position_embeddings", "context_length")
        self.eps = settings.positive("rms_norm_eps", "attention.layer_norm_rms_epsilon")
        if settings.is_gguf:
            embedding = settings.tensors.get("token_embd.weight")
            if embedding is None or len(embedding.shape) != 2 or not embedding.rows:
                raise ModelError(f"{settings.path} lacks the matrix 'token_embd.weight'")
            self.vocabulary = embedding.rows
            self.tied = "output.weight" not in settings.tensors
        else:
            self.vocabulary = settings.integer("vocab_size", "vocab_size")
            self.tied = settings.flag("tie_word_embeddings", None, False)
        self.configure(settings)
        self.layers = tuple(self.layer(settings, number) for number in range(self.depth))

    @property
    def prompt_depth(self) -> int:
        """The layers that all of a prompt goes through. Any after them keep no state, and take only its last token."""
        return 1 + max(number for number, layer in enumerate(self.layers) if not isinstance(layer.mixer.state, Shared))

    @classmethod
    def claims(cls, fields: Fields) -> bool:
        """Whether a GGUF file with its `gguf_name` is its own. Of those that say so, the most derived class gets it."""
        return True

    @abstractmethod
    def configure(self, settings: Settings) -> None:
        """Read the settings that the layers share."""

    @abstractmethod
    def layer(self, settings: Settings, number: int) -> Layer:
        """Layers that are equal share their compiled plans."""

    def slots(self) -> Iterator[Slot]:
        """The weights outside the layers."""
        table = (self.vocabulary, self.width)
        yield Slot("embedding", "token_embd.weight", EMBEDDING, table, used=float(self.tied))
        yield Slot("norm", "output_norm.weight", "model.norm.weight", (self.width,))
        output, bias = projection("output", "output", "lm_head", table)
        yield output._replace(required=not self.tied)
        yield bias

    def sets_aside(self, name: str) -> bool:
        """Whether a tensor that has no slot is dropped and not refused, as layers for multi-token prediction are."""
        return False

    def embed(self, tokens: Tensor, weights: Weights) -> Tensor:
        """The float32 residual stream of each token."""
        x = looked_up(tokens, weights, "embedding")
        return x if self.embedding_scale == 1 else x * self.embedding_scale

    def layer_inputs(self, x: Tensor, tokens: Tensor, weights: Weights) -> Tensor | None:
        """[tokens, layers, ...], if each layer has an input of its own. It gets its part as `step.layer_input`."""
        return None

    def hidden(self, x: Tensor, weights: Weights) -> Tensor:
        return ow.rms_norm(x.to(weights["norm"].device), weights["norm"], self.eps)

    def logits(self, hidden: Tensor, weights: Weights) -> Tensor:
        logits = linear(hidden, weights, "output")
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        return ow.tanh(logits / self.logit_softcap) * self.logit_softcap if self.logit_softcap else logits


@cache
def registered() -> tuple[type[Architecture], ...]:
    """Each class comes after those that it derives from."""
    for module in pkgutil.iter_modules(architectures.__path__):
        importlib.import_module(f"{architectures.__name__}.{module.name}")
    return tuple(_CLASSES)
