"""Read safetensors files, single or sharded.

The `safetensors` package maps the whole file and cannot hand bfloat16 to NumPy, so the header is read here.
"""

from pathlib import Path
from typing import Any

from opwright.errors import ModelError
from opwright.models.formats.sources import MAX_JSON_BYTES, Source, open_source, parse_json, read_json
from opwright.models.formats.stored import MAX_RANK, StoredTensor, check_disjoint

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3",
    "F8_E5M2": "float8_e5m2",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a file, or of a model's folder."""
    if not path.is_dir():
        return _read_file(path)
    if (path / SINGLE).exists():
        return _read_file(path / SINGLE)
    if not (path / INDEX).exists():
        raise ModelError(f"{path} holds neither {SINGLE} nor {INDEX}; pickled weights (.bin, .pt) are never loaded")
    places = read_index(path / INDEX)
    shards = {shard: _read_file(path / shard) for shard in sorted(set(places.values()))}
    for name, shard in places.items():
        if name not in shards[shard]:
            raise ModelError(f"{path / shard} lacks tensor {name!r}, which {INDEX} places there")
    # As in transformers, a shard's tensors count even if the index leaves them out.
    tensors: dict[str, StoredTensor] = {}
    for contents in shards.values():
        for name, tensor in contents.items():
            first = tensors.setdefault(name, tensor)
            if first is not tensor and not first.equals(tensor):
                raise ModelError(f"{tensor.where} is also in {first.source.path.name}, with other values")
    return tensors


def read_index(path: Path) -> dict[str, str]:
    """Tensor name -> the file beside the index that holds it."""
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict):
        raise ModelError(f"{path} is damaged: it has no weight_map")
    for shard in places.values():
        if not isinstance(shard, str) or not shard.isprintable() or any(mark in shard for mark in "/\\:"):
            raise ModelError(f"{path} names the shard {shard!r}, which is not a plain file name")
    return places


def _read_file(path: Path) -> dict[str, StoredTensor]:
    with open_source(path) as (file, source):
        length = int.from_bytes(file.read(8), "little")
        if 8 + length > source.size:
            raise ModelError(f"{path} is cut off or is not a safetensors file: its header runs past its end")
        if length > MAX_JSON_BYTES:
            raise ModelError(f"{path} has a header of {length} bytes, over the limit of {MAX_JSON_BYTES}")
        header = parse_json(file.read(length), path)
    header.pop("__metadata__", None)
    tensors = {name: _tensor(name, record, source, 8 + length) for name, record in header.items()}
    check_disjoint(list(tensors.values()))
    return tensors


def _tensor(name: str, record: Any, source: Source, data_start: int) -> StoredTensor:
    where = f"{source.path}: tensor {name!r}"
    match record:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, stop]} if _sound(shape, start, stop):
            if dtype not in _DTYPES:
                raise ModelError(f"{where} has the unsupported dtype {dtype!r}")
            tensor = StoredTensor(name, _DTYPES[dtype], tuple(shape), source, data_start + start)
            if tensor.nbytes != stop - start:
                raise ModelError(f"{where} has {stop - start} bytes, but {dtype} {tensor.shape} takes {tensor.nbytes}")
            return tensor
    raise ModelError(f"{where} has a damaged record")


def _sound(shape: list[Any], *offsets: Any) -> bool:
    return len(shape) <= MAX_RANK and all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, *offsets))
