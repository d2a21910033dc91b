"""The gradients are those that PyTorch derives from the forward operators, and the optimisers follow its own."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opwright as ow
from opwright.errors import ArgumentError

torch = pytest.importorskip("torch")
functional = torch.nn.functional

RNG = np.random.default_rng(0)
X, LABELS, INDICES = RNG.normal(size=(3, 2, 8)), RNG.dirichlet(np.ones(8), (3, 2)), np.array([2, 0, 2, -1])
GRADIENTS = {
    "silu": (functional.silu, ow.silu_back),
    "softmax": (
        lambda x: (0.5 * x).softmax(1),
        lambda grad, x: ow.softmax_back(grad, ow.softmax(x, 1, scale=0.5), 1, scale=0.5),
    ),
    "rms_norm": (lambda x: functional.rms_norm(x, (8,), eps=0.1), lambda grad, x: ow.rms_norm_back(grad, x, 0.1)),
    "tile": (lambda x: x.tile(20, 2, 1, 3), lambda grad, x: ow.tile_back(grad, x.shape)),
    "gather": (lambda x: x[INDICES], lambda grad, x: ow.gather_back(grad, INDICES, 3)),
    "cross_entropy_loss": (
        lambda x: functional.cross_entropy(x.reshape(6, 8), torch.from_numpy(LABELS).reshape(6, 8)),
        lambda grad, x: ow.cross_entropy_loss_back(grad, x, LABELS),
    ),
}


def on_cpu(array):
    return ow.tensor(array, device="cpu")


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient(name):
    (forward, backward), x = GRADIENTS[name], torch.tensor(X, requires_grad=True)
    y = forward(x)
    grad = np.random.default_rng(1).normal(size=y.shape)
    y.backward(torch.from_numpy(grad))
    assert_allclose(backward(on_cpu(grad), on_cpu(X)), x.grad, atol=1e-12)


def test_rope_backward_is_the_transpose():
    options = {"offset": 2, "scale": 0.25, "magnitude": 1.5, "yarn_context": 64, "sections": (2, 1)}
    positions, grad = [[5, 6, 900], [0, 70, 1]], np.random.default_rng(1).normal(size=X.shape)
    there, back = ow.rope(on_cpu(X), positions, **options), ow.rope(on_cpu(grad), positions, backward=True, **options)
    assert_allclose(np.vdot(there, grad), np.vdot(X, back), rtol=1e-12)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_steps_in_one_plan_follow_pytorchs(name):
    start = np.random.default_rng(2).normal(size=(5, 7))
    weights, m, v = (ow.State(on_cpu(start * share)) for share in (1, 0, 0))
    count = ow.State(on_cpu(0))

    @ow.compile
    def step(lr):
        grad = ow.flip(weights.value)  # it shows the memory that the step writes
        count.assign(count.value + 1)
        if name == "SGD":
            ow.opt_step_sgd(weights, grad, lr=lr, weight_decay=0.1)
        else:
            ow.opt_step_adamw(weights, grad, m, v, count.value, lr=lr, weight_decay=0.1)

    theirs = torch.tensor(start)
    optimizer = getattr(torch.optim, name)([theirs], weight_decay=0.1)
    for lr in (0.3, 0.2, 0.1):
        theirs.grad, optimizer.param_groups[0]["lr"] = theirs.flip(0, 1), lr
        optimizer.step()
        step(on_cpu(np.array(lr)))
    assert_allclose(weights.value, theirs, atol=1e-12)


def test_a_read_of_a_moment_stays_before_the_step():
    weights, m, v = (ow.State(ow.ones(32, device="cpu")) for _ in range(3))

    @ow.compile
    def change(grad):
        before = v.value * 2
        return before - ow.opt_step_adamw(weights, grad, m, v, 1, betas=(0.5, 0.5))[2]

    assert_allclose(change(ow.zeros(32, device="cpu")), 1.5)


def test_a_setting_that_shows_the_weights_is_read_once():
    weights = ow.State(ow.ones(37, device="cpu"))  # whole vectors and a tail, which are written apart
    assert_allclose(ow.opt_step_sgd(weights, ow.ones(37, device="cpu"), lr=weights.value[0]), 0)


@pytest.mark.parametrize("how", ["eager", "arguments", "closed over"])
def test_one_state_in_two_places_is_refused_even_by_a_plan_that_has_run(how):
    weights, m, v = (ow.State(ow.ones(32, device="cpu")) for _ in range(3))
    grad = ow.ones(32, device="cpu")
    step = {
        "eager": lambda v: ow.opt_step_adamw(weights, grad, m, v, 1),
        "arguments": partial(ow.compile(lambda m, v: ow.opt_step_adamw(weights, grad, m, v, 1)), m),
        "closed over": ow.compile(lambda v: ow.opt_step_adamw(weights, grad, m, v, 1)),
    }[how]
    step(v)
    before = weights.value.numpy().copy()
    for name, state in ("weights", weights), ("m", m):
        with pytest.raises(ArgumentError, match=f"opt_step_adamw: {name} and v are the same State"):
            step(state)
    assert (weights.value.numpy() == before).all()
