"""The tables of followed, harmless and refused keys."""

from pathlib import Path

import numpy as np
import pytest

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.verdicts import KeyTable, followed, harmless, refused

TABLE = KeyTable(
    followed("width window"),
    harmless("dropout", "only training uses it"),
    refused("cap", "capped logits", unless=(0,)),
    refused("experts", "mixtures of experts"),
)


def screened(**values):
    return TABLE.screen(Fields({f"a.{key}": value for key, value in values.items()}, Path("m"), "a.")).values


def test_a_reader_sees_only_the_followed_keys():
    found = screened(width=3, window=None, dropout=0.5, cap=np.zeros(2), experts=None, unknown=1)
    assert found == {"a.width": 3, "a.window": None}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"cap": 30.0}, "m: a.cap is 30.0, and must be 0: opwright does not support capped logits"),
        ({"cap": np.arange(2)}, "a.cap is array"),
        ({"experts": 0}, "a.experts is 0, and must be absent"),
    ],
)
def test_a_refusal_names_the_key_its_value_and_the_feature(values, message):
    with pytest.raises(ModelError, match=message):
        screened(**values)
