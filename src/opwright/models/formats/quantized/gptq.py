"""GPTQ, as AutoGPTQ and GPTQModel store it. Its tensors are [inputs, outputs], with codes packed along the inputs."""

import numpy as np

from opwright.errors import ModelError
from opwright.models.formats.derived import Weight
from opwright.models.formats.encodings import FLOATS
from opwright.models.formats.fields import Fields
from opwright.models.formats.quantized.bits import Bytes, as_bytes, unpacked
from opwright.models.formats.quantized.matrix import CodedMatrix, Tensors, expect, read_scales, span, take
from opwright.models.formats.stored import StoredTensor


def check(config: Fields) -> None:
    for key in ("checkpoint_format", "format"):
        if config.text(key, "gptq") not in ("gptq", "gptq_v2"):
            config.refuse(key, "gptq or gptq_v2: opwright does not read weights that are laid out for one kernel")
    if config.flag("is_marlin_format", False):
        config.refuse("is_marlin_format", "false: opwright does not read Marlin's layout")


def weights(tensors: Tensors, config: Fields) -> dict[str, Weight]:
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    return {f"{module}.weight": _weight(tensors, module, config) for module in modules}


def _weight(tensors: Tensors, module: str, config: Fields) -> Weight:
    """The bits and the groups come from the shapes, since `dynamic` may give each module its own."""
    codes = expect(tensors.pop(f"{module}.qweight"), ["int32"], (None, None))
    words, rows = codes.shape
    scales = expect(take(tensors, f"{module}.scales", codes), FLOATS, (None, rows))
    zeros = expect(take(tensors, f"{module}.qzeros", codes), ["int32"], (scales.shape[0], None))
    bits = 32 * zeros.shape[1] // rows
    if not 2 <= bits <= 8 or 32 * words % bits:
        raise ModelError(f"{zeros.where} has shape {zeros.shape}, which does not fit {codes.shape} at 2 to 8 bits")
    columns = 32 * words // bits
    group = span(scales, columns, scales.shape[0], [config.integer("group_size", -1, least=-1)])
    is_v1 = "gptq_v2" not in (config.get("checkpoint_format"), config.get("format"))
    overrides = [rule for rule in config.section("dynamic").values.values() if isinstance(rule, dict)]
    is_symmetric = config.flag("sym", True) and all(rule.get("sym", True) for rule in overrides)

    def read_zeros() -> Bytes:
        return _zero_points(zeros, bits, rows, is_v1).T

    def read_codes() -> Bytes:
        if is_symmetric and (read_zeros() != 2 ** (bits - 1)).any():
            raise ModelError(f"{zeros.where} is not symmetric: quantization_config's sym or checkpoint_format is wrong")
        return as_bytes(codes.read().T)

    zero_points = None if is_symmetric else read_zeros
    matrix = CodedMatrix(codes, (rows, columns), bits, group, read_codes, lambda: read_scales(scales).T, zero_points)
    if config.flag("desc_act", False):
        return matrix.weight(take(tensors, f"{module}.g_idx", codes))
    return matrix.weight(tensors.pop(f"{module}.g_idx", None), act_order=False)


def _zero_points(zeros: StoredTensor, bits: int, count: int, is_v1: bool) -> Bytes:
    """Version 1 stores each less one. GPTQModel subtracts from whole words, so a zero borrows from its neighbour."""
    words = zeros.read().view(np.uint32)
    if is_v1 and 32 % bits:
        return as_bytes((unpacked(as_bytes(words), bits, count) + 1) & (2**bits - 1))
    ones = 0xFFFFFFFF // (2**bits - 1) if is_v1 else 0
    return unpacked(as_bytes(words + np.uint32(ones)), bits, count)
