"""`from_blocks` with an open file."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opwright as ow
from opwright.backends.device import CHUNK_BYTES


@pytest.mark.parametrize("size", [0, 5, CHUNK_BYTES, 3 * CHUNK_BYTES + 7])
def test_a_file_is_read_from_its_position_and_no_further(size, device):
    data = np.random.default_rng(size).bytes(size + 9)

    def load(start):
        file = io.BytesIO(data)
        file.seek(start)
        return ow.from_blocks(file, "uint8", (size,), device), file.tell()

    with ThreadPoolExecutor(3) as pool:
        for start, (x, end) in enumerate(pool.map(load, range(6))):
            assert end == start + size and x.numpy().tobytes() == data[start:end]


def test_quantised_blocks_come_from_a_file_as_from_bytes():
    blocks = ow.to_blocks(ow.arange(256, dtype="float32").reshape(4, 64), "q8_0").tobytes()
    np.testing.assert_array_equal(*(ow.from_blocks(data, "q8_0", (4, 64)) for data in (blocks, io.BytesIO(blocks))))


def test_a_file_that_cannot_give_the_bytes_is_refused():
    file = io.BytesIO(bytes(17))
    with pytest.raises(ValueError, match="18 bytes, and the file ends"):
        ow.from_blocks(file, "q4_0", (1, 32))
    file.close()
    with pytest.raises(ow.Error, match="not open for reading"):
        ow.from_blocks(file, "q4_0", (1, 32))
