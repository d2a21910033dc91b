"""Random matrices as each library stores them. Each maker gives a module's tensors, and the float32 that they mean."""

import json

import ml_dtypes
import numpy as np

_SAFETENSORS = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "bfloat16": "BF16"}


def save(tensors, path):
    """safetensors' own writer for NumPy has no FP8."""
    header, end = {}, 0
    for name, x in tensors.items():
        dtype = _SAFETENSORS.get(x.dtype.name) or f"{x.dtype.kind.upper()}{8 * x.itemsize}"
        header[name] = {"dtype": dtype, "shape": x.shape, "data_offsets": [end, end := end + x.nbytes]}
    text = json.dumps(header).encode()
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *(x.tobytes() for x in tensors.values())]))


def words(codes, bits, less=0):
    """Each row as one long integer, cut into int32. `less` is subtracted from each word."""
    rows = [sum(int(code) << bits * at for at, code in enumerate(row)) for row in codes]
    data = b"".join(row.to_bytes(codes.shape[1] * bits // 8, "little") for row in rows)
    return (np.frombuffer(data, "<u4") - np.uint32(less)).view(np.int32).reshape(len(codes), -1)


def _rounded(w, bits, groups, sym, rng):
    count = groups.max() + 1
    shape = (len(w), count)
    scales = (rng.uniform(0.8, 1.2, shape) * 6 * w.std() / 2**bits).astype(np.float16)
    zeros = np.full(shape, 2 ** (bits - 1)) if sym else rng.integers(0, 2**bits, shape)
    codes = np.clip(np.rint(w / scales[:, groups]) + zeros[:, groups], 0, 2**bits - 1).astype(int)
    return codes, scales, zeros, ((codes - zeros[:, groups]) * scales[:, groups].astype(float)).astype(np.float32)


def gptq(w, config, rng):
    bits, size = config["bits"], config["group_size"]
    groups = np.arange(w.shape[1]) // (size if size > 0 else w.shape[1])
    groups = rng.permutation(groups) if config.get("desc_act") else groups
    codes, scales, zeros, values = _rounded(w, bits, groups, config["sym"], rng)
    if config.get("checkpoint_format") == "gptq_v2":
        qzeros = words(zeros.T, bits)
    else:
        qzeros = words((zeros.T - 1) % 8, 3) if bits == 3 else words(zeros.T, bits, 0xFFFFFFFF // (2**bits - 1))
    tensors = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.astype(np.int32)}
    return tensors, values


def awq(w, config, rng):
    codes, scales, zeros, values = _rounded(w, 4, np.arange(w.shape[1]) // config["group_size"], False, rng)
    order = np.arange(len(w)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    return {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4), "scales": scales.T}, values


def fp8(w, config, rng, dtype=ml_dtypes.float8_e4m3fn):
    by_row = config["quant_method"] == "fbgemm_fp8"
    height, width = (1, w.shape[1]) if by_row else config.get("weight_block_size") or w.shape
    scales = rng.uniform(1, 2, (-(-len(w) // height), -(-w.shape[1] // width))) * abs(w).max() / 448
    scales = scales.astype(np.float32 if scales.size > 1 else ml_dtypes.bfloat16)
    spread = scales.astype(np.float32).repeat(height, 0).repeat(width, 1)[: len(w), : w.shape[1]]
    codes = (w / spread).astype(dtype)
    if by_row:
        factors = {"weight_scale": scales, "input_scale_ub": np.float32([1200])}
    elif config.get("weight_block_size"):
        factors = {"weight_scale_inv": scales}
    else:
        factors = {"weight_scale_inv": scales.reshape(()), "activation_scale": np.ones((), np.float32)}
    return {"weight": codes, **factors}, codes.astype(np.float32) * spread


MAKERS = {"gptq": gptq, "awq": awq, "fp8": fp8, "fbgemm_fp8": fp8}
