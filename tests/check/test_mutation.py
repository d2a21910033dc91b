"""Mutation testing of the checker: the default sample must catch each fault of mutants.py in every operator.

test_operators.py shows that the same trials pass without a fault.
"""

import pytest
from mutants import Mutant, killers

from opwright.check.support import built_in

#: The mutants that survive, by operator, fault and sizes, and why.
SURVIVORS = {
    ("full", "shifted result", ("small", "large")): "all its elements are equal",
    ("ones", "shifted result", ("small", "large")): "all its elements are equal",
    ("zeros", "shifted result", ("small", "large")): "all its elements are equal",
    ("zeros", "lost result block", ("small", "large")): "a lost block is planted as zeros",
    ("zeros", "scaled result", ("large",)): "scaled zeros are zeros; the small mutant dies on an integer dtype",
    **{
        (name, "shifted input", ("small", "large")): "its seed and its offset have one element each"
        for name in ("random_bits", "random_normal", "random_uniform")
    },
}


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", built_in())
def test_every_mutant_is_killed_or_explained(name, seed):
    survivors = {mutant for mutant, trial in killers(name, seed).items() if trial is None}
    assert survivors == {Mutant(fault, size) for each, fault, sizes in SURVIVORS if each == name for size in sizes}


def test_no_explanation_names_an_unknown_operator():
    assert {name for name, _, _ in SURVIVORS} <= set(built_in())
