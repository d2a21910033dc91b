"""Making, viewing, promoting and moving tensors."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import opwright as ow
from opwright.tensors.storage import allocator_of


def shown(x):
    """The elements that a view's strides name, found without a kernel."""
    memory = np.empty(x._base.memory.size, np.uint8)
    x.device.read((x._base.memory, 0), memory)
    return np.ndarray(x.shape, np.int32, memory, x._offset, [4 * stride for stride in x._layout.strides])


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4), st.data())
def test_views_match_numpy(shape, data):
    a = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    x = ow.tensor(a)
    for step in data.draw(st.lists(st.sampled_from("itrb"), max_size=4)):
        base = x._base
        if step == "i":
            index = data.draw(arrays.basic_indices(a.shape, allow_newaxis=True, max_dims=6))
            a, x = np.asarray(a[index]), x[index]
        elif step == "t":
            order = data.draw(st.permutations(range(a.ndim)))
            a, x = a.transpose(order), x.transpose(order)
        elif step == "b":
            shape = (2,) * (a.ndim < 5) + tuple(3 if extent == 1 else extent for extent in a.shape)
            a, x = np.broadcast_to(a, shape), ow.broadcast_to(x, shape)
        elif a.size:
            shape = (data.draw(st.sampled_from([n for n in range(1, 9) if a.size % n == 0])), -1)
            a, x = a.reshape(shape), x.reshape(shape)
        assert step == "r" or x._base is base
        np.testing.assert_array_equal(shown(x), a, strict=True)


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        (1.5, None, "float32"),
        ([[1, 2]], None, "int64"),
        ([True], None, "bool"),
        (np.float64(2), None, "float64"),
        (np.arange(3, dtype=">i2"), None, "int16"),
        (np.arange(6.0).reshape(2, 3).T, np.float16, "float16"),
        ([1.5, -2], "bfloat16", "bfloat16"),
        (np.zeros((0, 3), np.uint8), None, "uint8"),
    ],
)
def test_tensor_keeps_or_takes_a_dtype(data, dtype, expected):
    x = ow.tensor(data, dtype)
    assert (x.dtype, x.shape) == (expected, np.shape(data))
    np.testing.assert_array_equal(x, data)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64", "int64", "float16", "bfloat16"])
def test_every_way_in_converts_as_cast_does(dtype):
    a = np.array([1e20, -1e20, np.nan, 300, -1.5, 2.0**31, 2.0**63, 1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40])
    expected = ow.cast(a, dtype).numpy()
    for found in (ow.tensor(a, dtype), ow.tensor([a], dtype)[0], ow.State(ow.zeros(9, dtype=dtype)).assign(a)):
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)
    assert ow.tensor(a[0], dtype).item() == expected[0]


@pytest.mark.parametrize(
    ("number", "dtype", "expected"),
    [
        (1 + 2**-11 + 2**-40, "float16", 1 + 2**-10),
        (-1 - 2**-8 - 2**-40, "bfloat16", -1 - 2**-7),
        (2**60 + 2**52 + 1, "bfloat16", 2**60 + 2**53),
        (-(2**60) - 2**36 - 1, "float32", -(2**60) - 2**37),
        (2**64 - 2, "uint64", 2**64 - 2),
    ],
)
def test_a_python_number_is_rounded_once(number, dtype, expected):
    state = ow.State(ow.zeros((), dtype=dtype))
    for found in (ow.tensor([number, 1], dtype)[0], ow.full((), number, dtype=dtype), state.assign(number)):
        assert found.item() == expected


def test_tensor_and_numpy_copy():
    a = np.ones(3, np.float32)
    x = ow.tensor(a)
    a[0] = x.numpy()[1] = 5
    assert x.numpy().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("float16", 2.5, "float16"),
        ("int8", 3, "int8"),
        ("int32", 0.5, "float32"),
        ("bool", 1, "int64"),
        ("int8", "uint8", "int16"),
        ("int64", "float16", "float16"),
        ("float16", "bfloat16", "float32"),
        ("float32", "float64", "float64"),
        ("float16", np.array(1.0), "float16"),
        ("int8", np.array(1.0), "float64"),
    ],
)
def test_promotion(a, b, expected):
    x, y = ow.tensor([1], a), ow.tensor([1], b) if isinstance(b, str) else b
    assert (x + y).dtype == (y + x).dtype == expected


def test_transfer_and_pickle(device):
    a = np.random.default_rng(0).normal(size=(21, 64)).astype(np.float32)
    for x in (ow.tensor(a)[::-2, 3:].T, ow.tensor(a, "bfloat16"), ow.tensor(a, "q4_0"), ow.tensor(a[:0])):
        moved = x.to(device)
        assert moved.device is device and moved.to(device) is moved
        for same in (moved, moved.to("cpu"), pickle.loads(pickle.dumps(moved))):
            assert same.dtype == x.dtype
            np.testing.assert_array_equal(same.numpy(), x.numpy(), strict=True)


def test_a_copied_state_is_apart():
    state = ow.State(ow.ones(3))
    other = copy.deepcopy(state)
    state.assign(2)
    assert other.value.numpy().tolist() == [1, 1, 1]


def test_float64_is_narrowed_before_it_moves(twin):
    small, wide = twin(float64=False), ow.tensor(np.array([1.5]))
    assert ow.tensor(wide, "float32", small).item() == 1.5
    for call in (lambda: wide.to(small), lambda: ow.tensor(np.ones(1), device=small)):
        with pytest.raises(TypeError, match='small has no float64: use dtype="float32"'):
            call()


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda x: x + x.T, ValueError, r"add: shapes \(2, 3\) and \(3, 2\)"),
        (lambda x: x + "one", TypeError, "add: b must be a Tensor or a NumPy array, not str"),
        (lambda x: x + 10**400, ValueError, "out of range for float32"),
        (lambda x: ow.full(2, 10**400, dtype="float16"), ValueError, "out of range for float16"),
        (lambda x: ow.linspace(0, 1, 10**400), ValueError, "num"),
        (lambda x: ow.compile(lambda: ow.lang.indexed(min, (1,), 2**63, dtype="int64"))(), ValueError, "int64"),
        (lambda x: ow.op(reference=abs, accuracy=4, cases=[]), TypeError, "op: accuracy .* not 4"),
        (lambda x: ow.op(reference=4, accuracy=ow.EXACT, cases=[]), TypeError, "op: reference"),
        (lambda x: ow.op(reference=abs, accuracy=ow.EXACT, cases=ow.case(1)), TypeError, "op: cases"),
        (lambda x: ow.op(reference=abs, accuracy=ow.EXACT, cases=[], dtypes="int8"), TypeError, "op: dtypes"),
        (lambda x: ow.add(x), TypeError, "missing"),
        (lambda x: ow.add(x, {1}), TypeError, "hashable"),
        (lambda x: ow.sum(x, axis=2), ValueError, "axis 2 is out of range"),
        (lambda x: x[2], IndexError, "index 2"),
        (lambda x: x[0, 0, 0], IndexError, "does not fit"),
        (lambda x: x[[0]], TypeError, "ow.gather"),
        (lambda x: x[::0], ValueError, "step"),
        (lambda x: x.__setitem__(0, 1), TypeError, "ow.State"),
        (lambda x: x.reshape(4, -1), ValueError, "cannot become"),
        (lambda x: x.transpose(0, 0), ValueError, "permutation"),
        (lambda x: x[(None,) * 7], ValueError, "more than 8 axes"),
        (lambda x: ow.broadcast_to(x, (2**40, 2**40, 2, 3)), ValueError, "elements"),
        (lambda x: bool(x), ValueError, "not one number"),
        (lambda x: x.astype("float8"), TypeError, "float8"),
        (lambda x: x.to("tpu"), ValueError, "unknown device 'tpu'.* are .*cpu"),
        (lambda x: x.to(0), TypeError, "device must be"),
        (lambda x: ow.tensor([[1], [1, 2]]), ValueError, "not an array"),
        (lambda x: ow.tensor([1j]), TypeError, "real numbers"),
        (lambda x: ow.tensor([300], "uint8"), ValueError, "300"),
        (lambda x: ow.from_blocks(bytes(17), "q4_0", (1, 32)), ValueError, "18 bytes, not 17"),
        (lambda x: ow.from_blocks(bytes(36), "q4_0", (2, 32))[0], TypeError, "no views"),
        (lambda x: ow.zeros(2**50), MemoryError, "zeros: .* bytes"),
        (lambda x: ow.compile(3), TypeError, "callable"),
        (lambda x: ow.State([1]), TypeError, "must be a Tensor"),
    ],
)
def test_bad_input(call, kind, words):
    with pytest.raises(kind, match=words) as caught:
        call(ow.ones((2, 3)))
    assert isinstance(caught.value, ow.Error)


def test_memory_that_runs_out_comes_back(twin):
    small = twin(memory=1 << 20)
    x = ow.ones(100_000, device=small)
    y = x + x
    with pytest.raises(MemoryError, match="add: small cannot allocate") as caught:
        y + y
    assert isinstance(caught.value, ow.Error)
    del y, caught
    assert (x[:90_000] + 2).numpy().min() == 3  # of another size, so the idle buffer must go back first


def test_memory_stays_flat(twin):
    small = twin()
    allocator, x = allocator_of(small), ow.ones(1 << 20, device=small)
    x[:16] + x[:16]
    before = allocator.held_bytes
    for _ in range(20_000):
        x[:16] + x[:16]
    assert allocator.held_bytes == before
    for size in range(1000, 1 << 20, 1049):
        x[:size] * 2
    assert allocator.held_bytes < 48 << 20  # one buffer of each size class would take 190 MiB
    assert len(ow.multiply._plans) <= 256


@pytest.mark.parametrize("dtype", ["q8_0", "q4_k", "bfloat16"])
def test_to_blocks_gives_what_a_file_holds(dtype):
    import gguf

    x = ow.tensor(np.random.default_rng(0).standard_normal((256, 3), np.float32)).T
    blocks, expected = ow.to_blocks(x, dtype), ow.tensor(x, dtype).numpy()
    kind = gguf.GGMLQuantizationType[dtype.replace("bfloat", "bf").upper()]
    np.testing.assert_array_equal(gguf.dequantize(blocks, kind), expected, strict=True)
    np.testing.assert_array_equal(ow.from_blocks(blocks, dtype, x.shape), expected)
    with pytest.raises(TypeError, match=r"to_blocks: .*q8_0"):
        ow.to_blocks(ow.quantize(x, "q8_0"), dtype)


def test_numpy_later_gives_the_values_of_its_own_moment(device):
    x = ow.tensor(np.arange(64).reshape(2, 32), "float32", device)
    state = ow.State(x)
    tensors = [x, x.T[1:], x.astype("bfloat16"), ow.quantize(x, "q8_0"), x[:0], state.value]
    expected = [each.numpy() for each in tensors]
    awaited = [each.numpy_later() for each in tensors]
    state.assign(-x)
    for values, array in zip(awaited * 2, expected * 2):
        np.testing.assert_array_equal(values(), array, strict=True)
