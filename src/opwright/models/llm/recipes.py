"""Which type each weight gets under a `quantize` name."""

from opwright.models.formats.encodings import ENCODINGS, has_whole_blocks
from opwright.models.llm.architecture import Architecture
from opwright.models.llm.blocks.attention import Attention
from opwright.models.llm.weights import Slot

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


def type_in_file(architecture: Architecture, name: str, slot: Slot, file_type: str) -> str:
    """The type of a weight in a GGUF file of one of the `FILE_TYPES`."""
    if not slot.is_matrix:
        return "float32"
    return _fitting(_mixed(architecture, name, file_type), slot.shape) or "float16"


def type_on_load(architecture: Architecture, name: str, slot: Slot, quantize: str) -> str | None:
    """The type that a float matrix is loaded as, or None to leave it. A block type's own name means that type alone."""
    if quantize in QUANTIZED:
        return _fitting(quantize, slot.shape)
    return type_in_file(architecture, name, slot, quantize)


def _fitting(dtype: str, shape: tuple[int, ...]) -> str | None:
    return next((each for each in (dtype, QUANTIZED.get(dtype)) if each and has_whole_blocks(each, shape)), None)


def _mixed(architecture: Architecture, name: str, file_type: str) -> str:
    """As in llama.cpp's files of the same name, the matrices whose errors cost most get more bits."""
    usual = file_type.removesuffix("_m")
    if file_type == "q8_0" or ENCODINGS[usual].block_size == 1:
        return file_type
    if not name.startswith("layers."):
        return "q6_k" if name == ("embedding" if architecture.tied else "output") else usual
    _, number, part = name.split(".")
    layer = int(number)
    eighth = architecture.depth // 8
    is_down = part.startswith("down")
    if file_type.endswith("_m") and (part in ("v", "conv_input") or is_down):
        inner = eighth <= layer < 7 * architecture.depth // 8
        return usual if inner and (layer - eighth) % 3 != 2 else "q6_k"
    mixer = architecture.layers[layer].mixer
    shared_values = part == "v" and isinstance(mixer, Attention) and mixer.heads >= 4 * mixer.kv_heads
    return "q5_k" if file_type == "iq4_nl" and (shared_values or (is_down and layer < eighth)) else usual
