"""GGUF files with a well-known model's shapes and mix of types, and random weights."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.check import values
from opwright.errors import require
from opwright.models.formats.encodings import ENCODINGS
from opwright.models.formats.gguf_writer import TensorData, write_gguf
from opwright.models.llm.rope_scaling import ROPE_FACTORS

#: In each file's name. Raise it when the contents change, so that old files are not reused.
_VERSION = 1
#: The blocks that a tensor's are drawn from: fresh random numbers for gigabytes would take longer than the writing.
_POOL_BYTES = 8 << 20


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int
    context: int
    rope_base: float
    tied: bool
    rope_factors: bool = False


SHAPES = {
    "smollm2-135m": Shape(30, 576, 9, 3, 1536, 49152, 8192, 1e5, tied=True),
    "llama-3.2-1b": Shape(16, 2048, 32, 8, 8192, 128256, 131072, 5e5, tied=True, rope_factors=True),
    "llama-3.2-3b": Shape(28, 3072, 24, 8, 8192, 128256, 131072, 5e5, tied=True, rope_factors=True),
    "llama-3-8b": Shape(32, 4096, 32, 8, 14336, 128256, 8192, 5e5, tied=False),
}
#: For each mix: its usual type, the type of the matrix that gives the logits, and GGUF's number for it.
MIXES = {
    "q4_0": ("q4_0", "q6_k", 2),
    "q4_k_m": ("q4_k", "q6_k", 15),
    "q8_0": ("q8_0", "q8_0", 7),
    "f16": ("float16", "float16", 1),
    "bf16": ("bfloat16", "bfloat16", 32),
}
_FOR_SHORT_ROWS = {"q4_k": "q5_0", "q6_k": "q8_0"}
#: For each type: the byte at which a block's scale lies, and the deviation of random codes at a scale of 1.
_SCALES = {"q4_0": (0, 4.64), "q5_0": (0, 9.25), "q8_0": (0, 73.9), "q4_k": (0, 168.3), "q6_k": (208, 1366.0)}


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
        write_gguf(path, _metadata(name, mix), _tensors(SHAPES[name], mix))
    return path


def layout(shape: Shape, mix: str) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each tensor's name, type and extents. The types are those that llama.cpp's quantiser picks."""
    usual, last, _ = MIXES[mix]
    width = shape.width
    keys = shape.width // shape.heads * shape.kv_heads

    def matrix(name: str, dtype: str, rows: int, columns: int) -> tuple[str, str, tuple[int, ...]]:
        fits = columns % ENCODINGS[dtype].block_size == 0
        return f"{name}.weight", dtype if fits else _FOR_SHORT_ROWS[dtype], (rows, columns)

    yield matrix("token_embd", last if shape.tied else usual, shape.vocabulary, width)
    for layer in range(shape.layers):
        finer = "q6_k" if mix == "q4_k_m" and _is_finer(layer, shape.layers) else usual
        yield f"blk.{layer}.attn_norm.weight", "float32", (width,)
        yield matrix(f"blk.{layer}.attn_q", usual, width, width)
        yield matrix(f"blk.{layer}.attn_k", usual, keys, width)
        yield matrix(f"blk.{layer}.attn_v", finer, keys, width)
        yield matrix(f"blk.{layer}.attn_output", usual, width, width)
        yield f"blk.{layer}.ffn_norm.weight", "float32", (width,)
        yield matrix(f"blk.{layer}.ffn_gate", usual, shape.ffn, width)
        yield matrix(f"blk.{layer}.ffn_up", usual, shape.ffn, width)
        yield matrix(f"blk.{layer}.ffn_down", finer, width, shape.ffn)
    yield "output_norm.weight", "float32", (width,)
    if not shape.tied:
        yield matrix("output", last, shape.vocabulary, width)
    if shape.rope_factors:
        yield ROPE_FACTORS, "float32", (width // shape.heads // 2,)


def _is_finer(layer: int, layers: int) -> bool:
    """Q4_K_M spends more bits on the first and last eighth of the layers, and on every third one between."""
    middle = range(layers // 8, 7 * layers // 8)
    return layer not in middle or layer in middle[2::3]


def _metadata(name: str, mix: str) -> dict[str, Any]:
    shape = SHAPES[name]
    return {
        "general.architecture": "llama",
        "general.name": f"{name} with random weights",
        "general.file_type": MIXES[mix][2],
        "general.quantization_version": 2,
        "llama.block_count": shape.layers,
        "llama.context_length": shape.context,
        "llama.embedding_length": shape.width,
        "llama.feed_forward_length": shape.ffn,
        "llama.vocab_size": shape.vocabulary,
        "llama.attention.head_count": shape.heads,
        "llama.attention.head_count_kv": shape.kv_heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.dimension_count": shape.width // shape.heads,
        "llama.rope.freq_base": shape.rope_base,
        "tokenizer.ggml.model": "no_vocab",
    }


def _tensors(shape: Shape, mix: str) -> list[TensorData]:
    rng = np.random.default_rng(0)
    pools: dict[tuple[str, int], NDArray[np.uint8]] = {}
    tensors = []
    for name, dtype, extents in layout(shape, mix):
        if len(extents) == 1:
            tensors.append(TensorData(name, dtype, extents, rng.uniform(0.8, 1.2, extents).astype(np.float32)))
            continue
        if (key := (dtype, extents[1])) not in pools:
            # At this deviation a product is as large as its input, so activations stay near 1.
            pools[key] = _random_blocks(dtype, extents[1] ** -0.5, rng)
        count = math.prod(extents) // ENCODINGS[dtype].block_size
        tensors.append(TensorData(name, dtype, extents, _runs(pools[key], count, rng)))
    return tensors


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
