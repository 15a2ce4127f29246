"""The prover over the reals alone, with no trials behind it to catch a false proof."""

from itertools import takewhile

import pytest

from tests.reals import mutants
from tests.reals.laws import LAWS, NEAR_MISSES
from tests.reals.proving import function, inputs, prove
from vkpass.reals.algebra import Algebra
from vkpass.reals.field import Field


@pytest.mark.parametrize("before, after", LAWS)
def test_a_law_is_proved(before, after):
    assert not mutants.differ(before, after)
    assert prove(function(before), function(after), inputs()).obstacle is None


@pytest.mark.parametrize("safeguard", NEAR_MISSES)
def test_a_near_miss_is_not_proved(safeguard):
    before, after = map(function, NEAR_MISSES[safeguard])
    assert before(*inputs()).dtype == after(*inputs()).dtype
    for pair in ((before, after), (after, before)):
        assert not prove(*pair, inputs()).obstacle.startswith("it raised")


def test_the_prime_depends_on_the_seed():
    pair = (lambda x: x * (Field(0).p + 1)), (lambda x: x.clone())
    assert not any(prove(*pair, inputs()[:1], seed).proved for seed in (1, 2, 3))


def test_no_mutant_is_falsely_proved():
    false_proofs = []
    tally = mutants.survey(range(200), false_proofs)
    assert not false_proofs
    assert tally["proved"] >= 20


def test_the_mutants_show_a_wrong_rule(monkeypatch):
    monkeypatch.setattr(Algebra, "exp", lambda self, a: a * 0 + 1)
    false_proofs = []
    mutants.survey(takewhile(lambda _: not false_proofs, range(400)), false_proofs)
    assert false_proofs
