"""A mixture of experts' block: the launches that it fuses into, and its values on each kind of kernel."""

import numpy as np
import pytest
from test_tensor_cores import gpu

import opwright as ow

WIDTH, INNER, EXPERTS, CHOSEN = 256, 96, 12, 3


def block(hidden, norm, router, gate, up, down):
    x = ow.rms_norm(hidden, norm)
    factors, ids = ow.route_experts(ow.linear(x, router), CHOSEN)
    inner = ow.swiglu(*(ow.mul_mat_id(x[:, None], w, ids, "clip") for w in (gate, up)))
    return hidden + ow.mul_mat_id(inner, down, ids, "clip", combine=factors)


def expected(hidden, norm, router, gate, up, down):
    x = hidden / np.sqrt((hidden**2).mean(-1, keepdims=True) + 1e-6) * norm
    logits = x @ router.T
    ids = np.argsort(-logits)[:, :CHOSEN]
    factors = np.exp(np.take_along_axis(logits, ids, -1))
    gated, linear = (np.einsum("tk,tenk->ten", x, w[ids]) for w in (gate, up))
    inner = gated / (1 + np.exp(-gated)) * linear
    return hidden + np.einsum("te,tek,tenk->tn", factors / factors.sum(-1, keepdims=True), inner, down[ids])


def operands(device, tokens, dtypes):
    """The block's arguments, and its result."""
    rng = np.random.default_rng(tokens)
    shapes = [(EXPERTS, WIDTH), (EXPERTS, INNER, WIDTH), (EXPERTS, INNER, WIDTH), (EXPERTS, WIDTH, INNER)]
    arrays = [rng.normal(size=(tokens, WIDTH)), rng.uniform(0.5, 1.5, WIDTH)]
    arrays += [rng.normal(size=shape) * shape[-1] ** -0.5 for shape in shapes]
    given = [ow.tensor(each, "float32", "cpu") for each in arrays]
    given[3:] = [w.astype(dtype) if "float" in dtype else ow.quantize(w, dtype) for w, dtype in zip(given[3:], dtypes)]
    wanted = expected(*(each.astype("float32").numpy().astype("f8") for each in given))
    return [each.to(device) for each in given], wanted


def assert_block(device, tokens, dtypes, precision="accurate"):
    """Returns the templates that ran."""
    given, wanted = operands(device, tokens, dtypes)
    function = ow.compile(block, precision=precision)
    np.testing.assert_allclose(function(*given).numpy(), wanted, atol=0.03)
    return [kernel.template for kernel in function.explain(*given).kernels]


def test_a_few_tokens_take_four_launches_on_a_gpu(device):
    templates = assert_block(device, 3, ("q4_k", "q8_0", "q5_0"))
    assert templates == ["matvec", "sort", "matvec", "matvec"] or device.capabilities.is_cpu


def test_the_sum_over_experts_counts_the_bytes_of_the_chosen_ones():
    given, _ = operands(gpu("wgmma"), 1, ["q8_0"] * 3)
    moved = ow.compile(block).explain(*given).kernels[-1].bytes_moved
    assert 1 < moved / (given[-1].nbytes / EXPERTS * CHOSEN) < 1.2


def test_gate_and_up_share_one_sort_of_a_prompt():
    assert assert_block("cpu", 21, ("q4_k", "q8_0", "q5_0")).count("sort") == 3  # the gating and down have the others


@pytest.mark.parametrize(
    ("kind", "dtype"), [("wgmma", "q4_0"), ("wgmma", "bfloat16"), ("mma.sync", "float16"), ("known layout", "float16")]
)
def test_tensor_cores_gather_a_prompts_rows_themselves(kind, dtype):
    templates = assert_block(gpu(kind), 21, [dtype] * 3, "fast")
    assert templates[-2:] == ["tile matmul", "map"]


@pytest.mark.parametrize(("kind", "dtype", "first"), [("cpu", "q8_0", 2), ("cpu", "float32", 30), ("wgmma", "q8_0", 2)])
def test_a_plan_serves_another_number_of_tokens(kind, dtype, first):
    function = ow.compile(block, dynamic=[("tokens", None)])
    for tokens in (first, 7):
        given, wanted = operands("cpu" if kind == "cpu" else gpu(kind), tokens, [dtype] * 3)
        np.testing.assert_allclose(function(*given).numpy(), wanted, atol=0.03)
