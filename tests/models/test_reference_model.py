"""The NumPy forward pass with which `opwright bench` checks logits, on each family."""

import numpy as np
import pytest
from families import FAMILIES, write_family

import opwright as ow
from opwright.bench.reference_model import ReferenceModel


@pytest.mark.parametrize("name", FAMILIES)
def test_it_agrees_with_the_network_in_float32(name, tmp_path):
    folder = write_family(tmp_path, name, **({"sliding_window": 5} if name == "mistral" else {}))
    model = ow.models.load(folder, "cpu", quantize="float32")
    tokens = list(range(7, 400, 29))
    expected = model.logits(tokens)
    np.testing.assert_allclose(
        ReferenceModel(model._checkpoint).logits(tokens), expected, atol=1e-4 * abs(expected).max()
    )
