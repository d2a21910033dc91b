"""Training follows eager mode: the forward and the backward graphs are ours, and the optimiser is PyTorch's."""

import copy

import pytest

torch = pytest.importorskip("torch")

from frontends.torch_peer import compiled, fresh_dynamo, place_for  # noqa: E402, F401
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

STEPS = 20


def cnn():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 4),
    )
    return model, torch.randn(8, 3, 12, 12), torch.arange(8) % 4


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(16, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, activation="gelu", batch_first=True)
        self.qkv = nn.Linear(32, 96, bias=False)

    def forward(self, ids):
        x = self.layer(self.words(ids))
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return (x @ self.words.weight.T).flatten(0, 1) / 6


def transformer():
    ids = torch.randint(16, (4, 9))
    return Transformer(), ids[:, :-1], ids[:, 1:].flatten()


def losses(model, x, labels, wrap):
    loss_of = wrap(lambda x, labels: nn.functional.cross_entropy(model(x), labels))
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    found = []
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = loss_of(x, labels)
        loss.backward()
        optimiser.step()
        found.append(loss.detach())
    return torch.stack(found)


def follows_eager_mode(make, device):
    model, *data = (each.to(place_for(device)) for each in make())
    peer = copy.deepcopy(model)
    expected = losses(peer, *data, lambda function: function)
    actual = losses(model, *data, lambda function: compiled(function, fullgraph=True, device=device))
    assert expected[-1] < 0.8 * expected[0]
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert_close(model.state_dict(), peer.state_dict(), rtol=1e-3, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("make", [cnn, transformer])
def test_the_loss_follows_eager_mode(make, device):
    if device.backend in ("opencl", "sycl") and device.kind != "gpu":
        pytest.skip("the slow test has these drivers")
    follows_eager_mode(make, device)


@pytest.mark.slow
@pytest.mark.parametrize("make", [cnn, transformer])
def test_the_loss_follows_eager_mode_on_every_driver(make, device):
    follows_eager_mode(make, device)


def test_gradients_with_open_sizes_and_checkpoints():
    layer = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh())

    def function(x):
        return checkpoint(layer, x, use_reentrant=False).flatten(0, 1)[1:].square().mean()

    ours = compiled(function, dynamic=True, fullgraph=True)
    for shape in [(3, 5, 8), (4, 7, 8), (2, 11, 8)]:
        x = torch.randn(shape, requires_grad=True)
        assert_close(*(torch.autograd.grad(each(x), [x, *layer.parameters()]) for each in (ours, function)))


def test_the_gradient_of_dropout_uses_the_same_mask():
    x = torch.ones(1000, requires_grad=True)
    y = compiled(lambda x: nn.functional.dropout(x, 0.5))(x)
    y.sum().backward()
    assert 400 < y.count_nonzero() < 600
    assert torch.equal(x.grad, y)


def test_an_optimiser_compiles():
    models = [nn.Linear(4, 3)]
    models.append(copy.deepcopy(models[0]))
    optimisers = [torch.optim.AdamW(model.parameters(), 0.1) for model in models]
    steps = [compiled(optimisers[0].step), optimisers[1].step]
    for _ in range(3):
        x = torch.randn(5, 4)
        for model, step in zip(models, steps):
            model.zero_grad()
            model(x).square().sum().backward()
            step()
    assert_close(*(model.state_dict() for model in models), rtol=1e-4, atol=1e-5)
