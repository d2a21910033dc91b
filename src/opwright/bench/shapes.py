"""GGUF files with a well-known model's shapes and mix of types, and random weights."""

import math
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

from opwright.bench.configs import MIXES, SHAPES
from opwright.check import values
from opwright.errors import require
from opwright.models.formats.encodings import ENCODINGS
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf_writer import TensorData, write_gguf
from opwright.models.llm.architecture import Architecture
from opwright.models.llm.blocks.attention import Attention
from opwright.models.llm.blocks.experts import is_expert
from opwright.models.llm.checkpoint import named_slots
from opwright.models.llm.reading import from_config
from opwright.models.llm.state import Recurrent
from opwright.models.llm.to_gguf import FileTensor, file_type, gguf_layout, setting_metadata, setting_tensors
from opwright.models.llm.weights import Slot
from opwright.models.tokenizers.from_gguf import CONTROL, NORMAL

#: In each file's name. Raise it when the contents change, so that old files are not reused.
_VERSION = 3
#: The blocks that a tensor's are drawn from: fresh random numbers for gigabytes would take longer than the writing.
_POOL_BYTES = 8 << 20


#: For each type: the byte at which a block's scale lies, and the deviation of random codes at a scale of 1.
_SCALES = {"q4_0": (0, 4.64), "q5_0": (0, 9.25), "q8_0": (0, 73.9), "q4_k": (0, 168.3), "q6_k": (208, 1366.0)}
_E2M1_DEVIATION = 2.93


def is_named(model: str) -> bool:
    return model.partition(":")[0].lower() in SHAPES


def parse(model: str) -> tuple[str, str]:
    name, _, mix = model.lower().partition(":")
    require(mix in MIXES, f"model {model!r} must end in one of {', '.join(':' + each for each in MIXES)}")
    return name, mix


def file_of(model: str, folder: Path) -> Path:
    """The file of a name such as `llama-3.2-1b:q4_0`, which is written unless it is already in the folder."""
    name, mix = parse(model)
    path = folder / f"{name}-{mix}-random-v{_VERSION}.gguf"
    if not path.exists():
        architecture, settings = from_config(Fields(SHAPES[name], path))
        metadata = setting_metadata(architecture, settings) | {
            "general.name": f"{name} with random weights",
            "general.file_type": file_type(MIXES[mix], layout(architecture, mix)),
            "general.quantization_version": 2,
        }
        metadata |= _vocabulary(architecture.vocabulary)
        write_gguf(path, metadata, setting_tensors(settings) + _tensors(architecture, mix))
    return path


def _vocabulary(size: int) -> dict[str, Any]:
    """All bytes, made-up words and an end token, so that the file can be served too."""
    spellings = ("Ġ" + "".join(word) for length in range(1, 5) for word in product(ascii_lowercase, repeat=length))
    words = list(islice(spellings, size - 257))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*sorted(ByteLevel.alphabet()), *words, "<|endoftext|>"],
        "tokenizer.ggml.token_type": [NORMAL] * (size - 1) + [CONTROL],
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "tokenizer.ggml.bos_token_id": size - 1,
        "tokenizer.ggml.eos_token_id": size - 1,
        "tokenizer.chat_template": "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}assistant:",
    }


def layout(architecture: Architecture, mix: str) -> Iterator[FileTensor]:
    slots = named_slots(architecture)
    present = {name for name, slot in slots.items() if slot.required or (slot.declared and name != "output")}
    for tensor in gguf_layout(architecture, present, MIXES[mix]):
        is_mxfp4 = mix == "mxfp4" and tensor.dtype == "q8_0" and is_expert(tensor.name)
        yield tensor._replace(dtype="mxfp4") if is_mxfp4 else tensor


def _tensors(architecture: Architecture, mix: str) -> list[TensorData]:
    rng = np.random.default_rng(0)
    slots = named_slots(architecture)
    pools: dict[tuple[str, float], NDArray[np.uint8]] = {}
    tensors = []
    for name, dtype, shape, (ours, *_) in layout(architecture, mix):
        if not slots[ours].is_matrix:
            small = _small(slots[ours], shape, rng) * _left_to_norm(architecture, ours)
            tensors.append(TensorData(name, dtype, shape, small.astype(np.float32)))
            continue
        if (key := (dtype, _deviation(architecture, ours, shape[-1]))) not in pools:
            pools[key] = _random_blocks(*key, rng)
        count = math.prod(shape) // ENCODINGS[dtype].block_size
        tensors.append(TensorData(name, dtype, shape, _runs(pools[key], count, rng)))
    return tensors


def _deviation(architecture: Architecture, name: str, inputs: int) -> float:
    """A product is as large as its input, so activations stay near 1.

    Random routers and recurrences amplify any rounding until the logits cannot be checked. So beside those the
    embedding is about as large as the sum of all the layers' outputs.
    """
    last = architecture.layers[-1]
    has_experts = any(is_expert(slot.name) for slot in last.slots())
    is_recurrent = any(isinstance(layer.mixer.state, Recurrent) for layer in architecture.layers)
    if name == "embedding" and (has_experts or is_recurrent):
        return float(architecture.depth**0.5 * last.residual_scale / architecture.embedding_scale)
    return float(inputs**-0.5)


def _small(slot: Slot, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[Any]:
    """A weight that is never quantised. A router is sharp, so that an expert that is barely chosen counts little."""
    if slot.name.endswith("_bias"):
        return rng.normal(0, 0.1, shape)
    if slot.name == "conv":  # so large that no query is near orthogonal to its key, where rounding would flip a head
        return rng.normal(0, 2, shape)
    if slot.name == "decay_rate":
        return -np.exp(rng.uniform(-6, 0, shape))
    if len(shape) > 1:
        return rng.normal(0, (3 if slot.name == "router" else 1) * shape[-1] ** -0.5, shape)
    if slot.name == "norm":  # of one sign, it would make a tied model repeat its last token
        return rng.choice([-1, 1], shape)
    return rng.uniform(0.8, 1.2, shape)


def _left_to_norm(architecture: Architecture, name: str) -> float:
    """The scale that Gemma 4 leaves to a norm's weights. Without it, rounding would sway attention and routing."""
    if name.endswith(".router_norm"):
        return math.sqrt(architecture.width)
    if name.endswith(".post_experts_norm"):  # about the size of a weighted mean of experts, which this norm undoes
        return 0.25
    if not name.endswith(".k_norm"):
        return 1.0
    mixer = architecture.layers[int(name.split(".")[1])].mixer
    return 1 / (mixer.scale * math.sqrt(mixer.head_dim)) if isinstance(mixer, Attention) and mixer.scale else 1.0


def _runs(pool: NDArray[np.uint8], count: int, rng: np.random.Generator) -> Iterator[NDArray[np.uint8]]:
    half = len(pool) // 2
    for done in range(0, count, half):
        yield pool[rng.integers(half) :][: min(half, count - done)]


def _random_blocks(dtype: str, deviation: float, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Blocks, one a row, whose values have mean 0 and about this deviation."""
    size = ENCODINGS[dtype].block_bytes
    count = _POOL_BYTES // size
    if dtype in ("float16", "bfloat16"):
        return values.encode(deviation * rng.standard_normal(count, np.float32), dtype).view(np.uint8).reshape(-1, 2)
    blocks = rng.integers(256, size=(count, size), dtype=np.uint8)
    if dtype == "mxfp4":  # its scale is a power of two, which is rounded up or down at random
        blocks[:, 0] = 127 + np.log2(deviation / _E2M1_DEVIATION) + rng.random(count)
        return blocks
    at, unit = _SCALES[dtype]
    scales = deviation / unit * rng.uniform(0.75, 1.25, count)
    if dtype == "q4_k":  # each run's offset is 7.5 times its scale, which centres the codes 0 to 15
        blocks[:, 2:4] = _halves(7.5 * scales)
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    else:
        scales *= rng.choice([-1, 1], count)
    if dtype == "q8_0":  # no quantiser gives -128
        blocks[blocks == 128] = 0
    blocks[:, at : at + 2] = _halves(scales)
    return blocks


def _halves(numbers: NDArray[Any]) -> NDArray[np.uint8]:
    return numbers.astype("<f2").view(np.uint8).reshape(-1, 2)
