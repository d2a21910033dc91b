"""`sample` draws with the right chances, which its reference cannot show since it follows the same variates."""

import numpy as np
import pytest

import opwright as ow

DRAWS = 20000
CHANCES = np.array([0.05, 0.4, 0.01, 0.2, 0.1, 0.2, 0.04])


def shares(device, logits, draws=DRAWS, **options):
    rows = ow.broadcast_to(ow.tensor(np.asarray(logits, np.float32), device=device), (draws, len(logits)))
    tokens = ow.sample(rows, ow.tensor(np.arange(draws, dtype=np.uint32), device=device), **options).numpy()
    return np.bincount(tokens, minlength=len(logits)) / draws


def assert_drawn_from(found, weights, draws=DRAWS):
    expected = np.asarray(weights) / np.sum(weights)
    assert (np.abs(found - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / draws)).all(), (found, expected)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"temperature": 1.0}, range(7)),
        ({"temperature": 2.5}, range(7)),
        ({"temperature": 0.0}, [1]),
        ({"temperature": 1e-300}, [1]),
        ({"temperature": 1.0, "top_k": 2}, [1, 3]),  # the earlier of two equals
        ({"temperature": 1.0, "top_p": 0.5}, [1, 3]),
        ({"temperature": 1.0, "top_p": 0.85}, [1, 3, 4, 5]),
        ({"temperature": 1.0, "top_p": 0.7, "top_k": 3}, [1, 3]),  # a share of what top_k leaves
        ({"temperature": 0.5, "top_p": 0.6}, [1]),  # and of the chances at this temperature
        ({"temperature": 1.0, "min_p": 0.2}, [1, 3, 4, 5]),
        ({"temperature": 1.0, "min_p": 0.4, "top_p": 0.7}, [1, 3, 5]),  # top_p comes first
    ],
)
def test_the_chances(device, options, kept):
    weights = np.zeros(len(CHANCES))
    weights[kept] = CHANCES[kept] ** (1 / max(options["temperature"], 0.1))
    assert_drawn_from(shares(device, np.log(CHANCES), **options), weights)


def test_a_flat_row_is_cut_by_position(device):
    found = shares(device, np.zeros(1000), 1000, temperature=1.0, top_p=0.0045)
    assert_drawn_from(found, np.arange(1000) < 5, 1000)


def test_many_unlikely_tokens_get_their_share(device):
    found = shares(device, [np.log(499), *np.zeros(499)], 4000, temperature=1.0)
    assert_drawn_from(np.array([found[0], found[1:250].sum(), found[250:].sum()]), [499, 249, 250], 4000)


@pytest.mark.parametrize("options", [{}, {"top_k": 4}, {"top_p": 0.99}])
@pytest.mark.parametrize(
    ("logits", "weights"),
    [
        ([np.nan, 1, -np.inf, 1, np.nan], [0, 1, 0, 1, 0]),
        ([9, np.inf, np.nan, 0, np.inf], [0, 1, 0, 0, 1]),
        ([np.nan, -np.inf, np.nan, -np.inf, -np.inf], [1, 0, 0, 0, 0]),
        ([-3e38, 3e38, 0, 0, 3e38], [0, 1, 0, 0, 1]),
    ],
)
def test_logits_that_are_not_ordinary(device, logits, weights, options):
    assert_drawn_from(shares(device, logits, temperature=1.0, **options), weights)


def test_other_settings_run_the_same_kernels(device):
    logits, random = ow.tensor(np.zeros(50000, np.float32), device=device), ow.tensor(1, "uint32", device)

    def kernels(temperature, top_k, top_p):
        launches = ow.sample._launches(logits, random, temperature=temperature, top_k=top_k, top_p=top_p)
        return [launch.key for launch in launches]

    assert kernels(0.8, 40, 0.95) == kernels(1, 2, 0.5) == kernels(1.3, 64, 0.1)
    assert kernels(0.8, 0, 0.95) == kernels(1, 0, 0.5)


def test_a_row_with_its_own_settings_draws_what_it_would_alone(device):
    rng = np.random.default_rng(0)
    logits = ow.tensor(rng.integers(0, 6, (24, 500)).astype(np.float32), device=device)  # with many equals
    random = ow.tensor(rng.integers(0, 2**32, 24, np.uint32), device=device)
    settings = {
        "temperature": np.resize(np.float32([0, 0.7, 3, 50, 50]), 24),
        "top_k": np.resize(np.int32([0, 5, 64, 65, 100, 128]), 24),
        "top_p": np.resize(np.float32([1, 0.83, 0.41, 1, 0.97, 0.11, 1]), 24),
    }
    together = ow.sample(logits, random, **{name: ow.tensor(row, device=device) for name, row in settings.items()})
    for number, token in enumerate(together.numpy()):
        own = {name: row[number].item() for name, row in settings.items()}
        assert token == ow.sample(logits, random, **own).numpy()[number], own
