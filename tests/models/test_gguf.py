import os
import random
import re
import struct
import subprocess
import sys
import tracemalloc
from importlib.util import find_spec
from pathlib import Path

import gguf
import numpy as np
import pytest

from opwright.errors import ArgumentError, ArgumentTypeError, ModelError, OutOfRangeError
from opwright.models.formats import gguf_header as reader
from opwright.models.formats.encodings import ENCODINGS
from opwright.models.formats.gguf import read_gguf
from opwright.models.formats.gguf_writer import TensorData, write_gguf

MATRIX = np.arange(6 * 64, dtype=np.float32).reshape(6, 64)


def string(text):
    return struct.pack("<Q", len(text)) + text


def entry(key, kind, value):
    return string(key) + struct.pack("<I", kind) + value


def array(kind, count):
    return struct.pack("<IQ", kind, count)


def record(extents, type_id=0, offset=0, name=b"t"):
    return string(name) + struct.pack(f"<I{len(extents)}QIQ", len(extents), *extents, type_id, offset)


def raw(entries=(), records=(), version=3):
    return b"GGUF" + struct.pack("<IQQ", version, len(records), len(entries)) + b"".join([*entries, *records])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a modèl.gguf"


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_reads_what_the_gguf_package_writes(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(64)
    numbers = {f"uint{b}": 2**b - 1 for b in (8, 16, 32, 64)} | {f"int{b}": -(2 ** (b - 1)) for b in (8, 16, 32, 64)}
    numbers |= {"float32": 0.5, "float64": 0.1, "bool": True}
    for name, value in numbers.items():
        getattr(writer, f"add_{name}")(name, value)
    writer.add_array("words", ["a", "中", "b c"])
    writer.add_array("nested", [[1, 2], [3]])
    blocks = gguf.quantize(MATRIX, gguf.GGMLQuantizationType.Q4_0)
    writer.add_tensor("vector", MATRIX[0, :3].astype(np.float16))
    writer.add_tensor("blocks", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.add_tensor("cube", MATRIX.reshape(2, 3, 64))
    finish(writer)

    file = read_gguf(path)
    assert {name: file.metadata[name] for name in numbers} == numbers
    assert file.metadata["words"] == ["a", "中", "b c"]
    assert [row.tolist() for row in file.metadata["nested"]] == [[1, 2], [3]]
    assert (file.tensors["blocks"].dtype, file.tensors["blocks"].shape) == ("q4_0", (6, 64))
    np.testing.assert_array_equal(file.tensors["blocks"].read(2, 5), blocks[2:5], strict=True)
    np.testing.assert_array_equal(file.tensors["cube"].read(1), MATRIX.reshape(2, 3, 64)[1:], strict=True)
    np.testing.assert_array_equal(file.tensors["vector"].read(), MATRIX[0, :3].astype(np.float16), strict=True)
    with pytest.raises(OutOfRangeError, match=r"\[2, 7\)"):
        file.tensors["blocks"].read(2, 7)


def test_type_table_agrees_with_the_gguf_package():
    ours = {encoding.ggml_id: (name, encoding) for name, encoding in ENCODINGS.items()}
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        name, encoding = ours[kind.value]
        # Q8_1 has two f16 and 32 codes; some releases of the package still count two f32.
        assert (encoding.block_size, encoding.block_bytes) == ((32, 36) if name == "q8_1" else sizes)
        assert encoding.block_size == 1 or name == kind.name.lower()


@pytest.mark.parametrize(
    "odd", ["", "x" * 256, "x" * 257, "\0", "a" + "\0" * 7, "\1" + "\0" * 7 + "z", "\0\1\2\3\4\5\6\7"]
)
def test_long_string_arrays_with_awkward_members(path, odd):
    words = [f"é{number}" for number in range(9000)]
    for place in (0, 2047, 2048, 5000, 5001, 8999):
        words[place] = odd
    write_gguf(path, {"words": words, "more": ["after"], "none": []}, [])
    assert read_gguf(path).metadata == {"words": words, "more": ["after"], "none": []}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("extents", [(0, 3), (3, 0), (0,)])
def test_an_extent_of_zero_gives_an_empty_tensor(path, extents, version):
    path.write_bytes(raw(records=[record(extents)], version=version))
    assert read_gguf(path).tensors["t"].read().shape == extents[::-1]


MALFORMED = {
    "not a GGUF file": b"",
    "version 1 ": raw(version=1),
    "big-endian": raw(version=3 << 24),
    "must be a u32": raw([entry(b"general.alignment", 10, struct.pack("<Q", 32))]),
    "is 0, and must be a power of two": raw([entry(b"general.alignment", 4, bytes(4))]),
    "retired type id 4": raw(records=[record([32], 4)]),
    "unknown type id 999": raw(records=[record([32], 999)]),
    "blocks of 32": raw(records=[record([33], 2)]),
    "cut off": raw(records=[record([1000])]),
    "impossible shape": raw(records=[record([0, 2**63])]),
    "not a multiple of 32": raw(records=[record([1], offset=4)]),
    "overlap": raw(records=[record([4]), record([4], name=b"u")]),
    "tensor 't' appears twice": raw(records=[record([0])] * 2),
    "key 'k' appears twice": raw([entry(b"k", 0, b"\0")] * 2),
    "value type 13": raw([entry(b"k", 13, b"")]),
    "rank of tensor": raw(records=[record([1] * 9)]),
    "number of tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "number of keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
    "length of a name": raw([struct.pack("<Q", 2**40)]),
    "number of strings": raw([entry(b"k", 9, array(8, 2**40))]),
    "number of arrays": raw([entry(b"k", 9, array(9, 2**40))]),
    "nesting": raw([entry(b"k", 9, array(9, 1) * 5000)]),
    "runs past": raw([entry(b"k", 8, struct.pack("<Q", 2**64 - 1))]),
    "header runs past": raw([entry(b"k", 9, array(12, 2**63))]),
    "is one of 3 parts": raw([entry(b"split.count", 2, b"\3\0")]),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_files_are_refused(path, message):
    path.write_bytes(MALFORMED[message] + bytes(64))
    with pytest.raises(ModelError, match=message):
        read_gguf(path)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (entry(b"k", 8, struct.pack("<Q", reader.MAX_HEADER_BYTES)), "longer than the limit"),
        (entry(b"split.count", 4, struct.pack("<I", 5000)), "number at most 1024"),
    ],
    ids=["bytes", "parts"],
)
def test_refusing_a_huge_header_takes_little_memory(path, last, message):
    count = reader.MAX_STRINGS - 1
    words = entry(b"words", 9, array(8, count) + string("😀".encode() + b"x" * 20) * count)
    path.write_bytes(raw([words, last]))
    os.truncate(path, 2 * reader.MAX_HEADER_BYTES)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=message):
            read_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("odd", ["", "x" * 300, "\0" * 9])
def test_a_long_array_of_strings_that_defeat_the_quick_search(path, odd):
    words = [odd if number > 5000 and number % 1000 == 0 else str(number) for number in range(40_000)]
    write_gguf(path, {"words": words, "after": 1}, [])
    assert read_gguf(path).metadata == {"words": words, "after": 1}
    os.truncate(path, path.stat().st_size // 8)
    with pytest.raises(ModelError, match="cut off"):
        read_gguf(path)


def test_the_limits_are_of_all_parts_together(tmp_path):
    for number in range(2):
        metadata = {"split.no": number, "split.count": 2, "nested": [[1]] * (reader.MAX_ARRAYS // 2)}
        write_gguf(path := tmp_path / f"m-0000{number + 1}-of-00002.gguf", metadata, [])
    with pytest.raises(ModelError, match="number of arrays"):
        read_gguf(path)


def test_the_bytes_of_all_parts_count_together(tmp_path, monkeypatch):
    for number in range(2):
        metadata = {"split.no": number, "split.count": 2, "text": "x" * 600}
        write_gguf(path := tmp_path / f"m-0000{number + 1}-of-00002.gguf", metadata, [])
    assert read_gguf(path).metadata["split.no"] == 0
    monkeypatch.setattr(reader, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(ModelError, match="longer than the limit of 1000"):
        read_gguf(path)


def small_file(path):
    metadata = {"general.alignment": 32, "text": "é", "words": ["a", "bc"], "nested": [[1], [2.0]], "split.count": 0}
    write_gguf(path, metadata, [TensorData("t", "float32", (2, 4), MATRIX[:2, :4])])
    return path.read_bytes()


def test_every_cut_is_refused(path):
    whole = small_file(path)
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelError):
            read_gguf(path)


def test_random_damage_is_read_or_refused(path):
    whole, rng, refused = small_file(path), random.Random(0), 0
    for _ in range(2000):
        damaged = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(whole))] = rng.choice([0, 1, 8, 9, 127, 255, rng.randrange(256)])
        path.write_bytes(damaged)
        try:
            assert all(tensor.read().nbytes == tensor.nbytes for tensor in read_gguf(path).tensors.values())
        except ModelError:
            refused += 1
    assert 0 < refused < 2000


@pytest.mark.skipif(not find_spec("atheris"), reason="left out: atheris is not installed")
def test_a_seeded_run_of_the_fuzzer_finds_nothing(tmp_path):
    command = [sys.executable, Path(__file__).with_name("fuzz_gguf.py"), "-seed=1", "-runs=6000"]
    command = ["sh", "-c", '"$@"; exit $?', "sh", *command]  # a direct child would inherit this process's peak memory
    variables = os.environ | {"TMPDIR": str(tmp_path)}  # libFuzzer exits without cleaning up
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    first, last = (int(re.search(rf"{stage} +cov: (\d+)", result.stderr)[1]) for stage in ("INITED", "DONE"))
    assert last > first > 100


def test_a_file_that_changes_after_opening_is_refused(path):
    whole = small_file(path)
    tensor = read_gguf(path).tensors["t"]
    path.write_bytes(whole + b"more")
    with pytest.raises(ModelError, match="changed"):
        tensor.read()


def test_split_files_open_from_any_part(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=2)
    for number in range(5):
        writer.add_tensor(f"t{number}", MATRIX + number)
    finish(writer)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for part in parts:
        file = read_gguf(part)
        assert file.metadata["general.architecture"] == "llama"
        assert [tensor.read()[0, 0] for tensor in file.tensors.values()] == [0, 1, 2, 3, 4]
    parts[2].replace(parts[1])
    with pytest.raises(ModelError, match="not part 2 of 3"):
        read_gguf(parts[0])
    parts[1].unlink()
    with pytest.raises(ModelError, match="00002-of-00003"):
        read_gguf(parts[0])


def test_the_gguf_package_reads_what_we_write(path):
    blocks = gguf.quantize(MATRIX, gguf.GGMLQuantizationType.Q8_0)
    metadata = {"n": 7, "negative": -7, "big": 2**40, "x": 0.5, "on": True, "short": np.uint16(3), "ids": [1, 2]}
    metadata |= {"text": "é", "words": ["a", "b"]}
    tensors = [TensorData("v", "float32", (3,), MATRIX[:3, 1]), TensorData("q", "q8_0", (6, 64), iter(blocks))]
    write_gguf(path, metadata, tensors)
    file = gguf.GGUFReader(path)
    assert {key: file.fields[key].contents() for key in metadata} == metadata
    kinds = [file.fields[key].types[-1].name for key in metadata]
    assert kinds == ["UINT32", "INT32", "INT64", "FLOAT32", "BOOL", "UINT16", "INT32", "STRING", "STRING"]
    np.testing.assert_array_equal(file.tensors[0].data, MATRIX[:3, 1])
    np.testing.assert_array_equal(file.tensors[1].data, blocks)


@pytest.mark.parametrize(
    ("tensor", "error"),
    [
        (TensorData("t", "float32", (7, 64), MATRIX), ArgumentError),
        (TensorData("t", "q4_k", (6, 64), MATRIX), ArgumentError),
        (TensorData("t", "int32", (6, 64), MATRIX), ArgumentTypeError),
        (TensorData("t", "float32", (6, 64), (MATRIX[row] for row in range(7))), IndexError),
    ],
)
def test_a_failed_write_leaves_the_old_file_alone(path, tensor, error):
    path.write_bytes(b"old")
    with pytest.raises(error):
        write_gguf(path, {}, [tensor])
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
