import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow


def tokens(*rows):
    """One sequence with one head."""
    return ow.tensor(np.float32(rows)[None, :, None], device="cpu")


def test_each_rule_by_hand():
    """Two keys and one value, so that a transposed state cannot pass."""
    q, k, v, half = tokens([1, 1], [1, 2]), tokens([1, 0], [0, 1]), tokens([4], [6]), tokens([0.5, 0.5], [0.5, 0.5])
    state = ow.tensor([[[[8.0], [16.0]]]], device="cpu")
    turned = state.transpose(0, 1, 3, 2)
    for (out, new), first, expected in [
        (ow.gated_linear_attn(q, k, v, half, state, scale=1), state, [16, 24, 4, 10]),
        (ow.rwkv_wkv6(q, k, v, half, q[0, 1], state), state, [28, 48, 4, 10]),
        (ow.rwkv_wkv7(q, k, v, half, k, q, turned), turned, [32, 116, 24, 46]),
        (ow.gated_delta_net(q, k, v, v[..., 0] * 0, half[..., 0], turned, scale=1), turned, [22, 28, 6, 11]),
    ]:
        assert (out.shape, new.shape) == (v.shape, first.shape)
        assert_array_equal([*out.numpy().flat, *new.numpy().flat], expected)


def scan_operands(device):
    rng = np.random.default_rng(0)
    x, dt, b, c = (rng.normal(size=(1, 3, *rest)) for rest in ((2, 4), (2,), (1, 8), (1, 8)))
    return [ow.tensor(array, "float32", device) for array in (x, dt, -rng.random(2), b, c)]


def test_token_by_token_in_a_state_gives_the_snapshots():
    x, dt, a, b, c = scan_operands("cpu")
    whole, snapshots = ow.ssm_scan(x, dt, a, b, c, snapshots=5)
    state = ow.State(ow.zeros((1, 2, 4, 8), device="cpu"))

    @ow.compile
    def step(x, dt, b, c):
        out, new = ow.ssm_scan(x, dt, a, b, c, state.value)
        state.assign(new)
        return out

    for t in range(3):
        assert_allclose(step(*(term[:, t : t + 1] for term in (x, dt, b, c))), whole[:, t : t + 1], atol=1e-5)
        assert_allclose(state.value, snapshots[2 - t], atol=1e-5)
    assert not snapshots[3:].numpy().any()


def test_steps_through_slots_give_what_one_call_does():
    """The first step is padded with NaN and kept in slot 2, and the others go on in slot 0."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1, 5, 8)).astype("f4")
    weight = ow.tensor(rng.normal(size=(8, 4)), "float32", "cpu")
    windows, states = (ow.State(ow.full(shape, np.nan, device="cpu")) for shape in ((3, 3, 8), (3, 1, 8, 8)))

    def delta_rule(y, *state, **options):
        y = ow.l2_norm(y)[:, :, None]
        return ow.gated_delta_net(y, y, y, -abs(y[..., 0]), abs(y[..., 1]), *state, **options)

    @ow.compile
    def step(x, read, write, lengths):
        y = ow.ssm_conv_update(x, weight, windows, (read, write), lengths=lengths, activation="silu")[0]
        return delta_rule(y, states, slots=(read, write))[0]

    def run(rows, *numbers):
        return step(ow.tensor(rows, device="cpu"), *(ow.tensor([n], device="cpu") for n in numbers)).numpy()

    whole = ow.silu(ow.ssm_conv(ow.tensor(np.pad(x, ((0, 0), (3, 0), (0, 0))).mT, device="cpu"), weight))
    expected = delta_rule(whole)[0].numpy()
    first = run(np.concatenate([x[:, :2], x[:, :1] * np.nan], 1), -1, 2, 2)
    assert_allclose(first[:, :2], expected[:, :2], atol=1e-6)
    for _ in range(2):
        rest = [run(x[:, t : t + 1], 2 if t == 2 else 0, 0, 1) for t in range(2, 5)]
        assert_allclose(np.concatenate(rest, 1), expected[:, 2:], atol=1e-6)
    assert np.isnan(windows.value.numpy()[1]).all() and np.isnan(states.value.numpy()[1]).all()


def test_the_gpu_form_saves_every_snapshot_after_whole_batches():
    gpu = next((x for x in ow.backends.devices() if x.capabilities.subgroup_size > 1), None)
    if gpu is None:
        pytest.skip("left out: no device has subgroups")
    rng = np.random.default_rng(0)
    for tokens in range(17, 25):
        term, gate = rng.uniform(-0.3, 0.3, (1, tokens, 1, 8)), rng.uniform(0, 1, (1, tokens, 1))
        operands = (term, term, term, -gate, gate)
        got, expected = (
            ow.gated_delta_net(*(ow.tensor(x, "float32", on) for x in operands), snapshots=2)[1] for on in (gpu, "cpu")
        )
        assert_allclose(got.numpy(), expected.numpy(), atol=1e-5)


def check_wild_ids(device):
    operands, states = scan_operands(device), ow.tensor(np.ones((2, 2, 4, 8), np.float32), device=device)
    for wild in (2, -3, 2**40, -(2**63)):
        with pytest.raises(IndexError, match=f"ssm_scan: index {wild} is out of range"):
            ow.ssm_scan(*operands, states, ids=[wild])[0].numpy()
    expected = ow.ssm_scan(*scan_operands("cpu"), states.to("cpu"), ids=[1])[0]
    assert_allclose(ow.ssm_scan(*operands, states, ids=[1])[0], expected, atol=1e-5)


def test_a_wild_id_raises_and_the_next_call_works():
    check_wild_ids("cpu")


@pytest.mark.slow
def test_wild_ids_on_each_device(device):
    check_wild_ids(device)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("left", [False, True])
def test_solve_triangular_means_what_pytorchs_does(upper, left):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    a, b = rng.normal(size=(2, 6, 6)) + 4 * np.eye(6), rng.normal(size=(6, 6))
    options = {"upper": upper, "left": left, "unitriangular": upper}
    expected = torch.linalg.solve_triangular(torch.tensor(a), torch.tensor(b), **options)
    assert_allclose(ow.solve_triangular(ow.tensor(a, device="cpu"), b, **options), expected.numpy(), atol=1e-12)
