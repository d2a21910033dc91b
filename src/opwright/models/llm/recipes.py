"""Which type each weight gets under a `quantize` name."""

from opwright.models.formats.encodings import ENCODINGS, has_whole_blocks
from opwright.models.llm.config import Config

#: What `convert` writes, each with llama.cpp's number for a file of that type.
FILE_TYPES = {
    **{"q8_0": 7, "q6_k": 18, "q5_k_m": 17, "q5_1": 9, "q5_0": 8, "q4_k_m": 15, "q4_1": 3, "q4_0": 2, "iq4_nl": 25},
    **{"float16": 1, "bfloat16": 32, "float32": 0},
}
#: The block types that weights can be quantised to, each with its stand-in for rows that are not whole blocks.
QUANTIZED: dict[str, str | None] = {
    **dict.fromkeys(("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")),
    **{"q6_k": "q8_0", "q5_k": "q5_1", "q4_k": "q5_0"},
}
#: What `load` takes.
LOAD_TYPES = tuple(FILE_TYPES | QUANTIZED)


def type_in_file(name: str, shape: tuple[int, ...], file_type: str, config: Config) -> str:
    """The type of a weight in a GGUF file of one of the `FILE_TYPES`."""
    if len(shape) == 1:
        return "float32"
    return _fitting(_mixed(name, file_type, config), shape) or "float16"


def type_on_load(name: str, shape: tuple[int, ...], quantize: str, config: Config) -> str | None:
    """The type that a float matrix is loaded as, or None to leave it. A block type's own name means that type alone."""
    return _fitting(quantize, shape) if quantize in QUANTIZED else type_in_file(name, shape, quantize, config)


def _fitting(dtype: str, shape: tuple[int, ...]) -> str | None:
    return next((each for each in (dtype, QUANTIZED.get(dtype)) if each and has_whole_blocks(each, shape)), None)


def _mixed(name: str, file_type: str, config: Config) -> str:
    """As in llama.cpp's files of the same name, the matrices whose errors cost most get more bits."""
    usual = file_type.removesuffix("_m")
    if file_type == "q8_0" or ENCODINGS[usual].block_size == 1:
        return file_type
    if not name.startswith("layers."):
        return "q6_k" if name == "output" or config.tied_embeddings else usual
    _, number, part = name.split(".")
    layer = int(number)
    eighth = config.layers // 8
    if file_type.endswith("_m") and part in ("v", "down"):
        inner = eighth <= layer < 7 * config.layers // 8
        return usual if inner and (layer - eighth) % 3 != 2 else "q6_k"
    shared_values = part == "v" and config.heads >= 4 * config.kv_heads
    return "q5_k" if file_type == "iq4_nl" and (shared_values or (part == "down" and layer < eighth)) else usual
