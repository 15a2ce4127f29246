"""Random programs and mutants of them. Every proved pair is run for real."""

import pytest

from tests.prover import model_programs, programs
from tests.prover.programs import Tally, try_program
from vkpass.prover import Proof
from vkpass.prover.values import as_lists, signature


def test_no_mutant_is_falsely_proved():
    tally = Tally()
    for seed in range(40):
        try_program(seed, 8, tally)
    assert not tally.false_proofs
    assert tally.counts["functionalized", "proved", "equal"] >= 39
    assert tally.counts["mutant", "proved", "equal"] > 100
    assert tally.counts["mutant", "not proved", "different"] > 100


def test_no_mutant_of_a_model_is_falsely_proved():
    tally = Tally()
    for seed in range(18):
        model_programs.try_program(seed, 6, tally)
    assert not tally.false_proofs
    assert tally.counts["mutant", "proved", "equal"] > 10


@pytest.mark.parametrize(
    ("rule", "broken"),
    [
        ("vkpass.prover.proof.sizes_that_break", lambda *_: ()),
        ("vkpass.prover.proof.added_code", lambda _: ()),
        ("vkpass.prover.observables.written_too_early", lambda *_: None),
        ("vkpass.prover.kernel_strides.KEEP_CHANNELS_LAST", ()),
        ("vkpass.prover.operators.CAST_THEIR_RESULT", ("aten::gelu", "aten::neg")),
        ("vkpass.prover.lowering.signature", lambda call, found: signature(as_lists(call), found)),
    ],
)
def test_a_prover_without_one_rule_is_caught(monkeypatch, rule, broken):
    monkeypatch.setattr(rule, broken)
    tally = Tally()
    for seed in range(60):
        model_programs.try_program(seed, 6, tally)
        if tally.false_proofs:
            break
    assert tally.false_proofs


def test_a_prover_that_proves_everything_is_caught(monkeypatch):
    monkeypatch.setattr(programs, "prove", lambda *graphs, inputs: Proof(True))
    tally = Tally()
    for seed in range(3):
        try_program(seed, 8, tally)
    assert tally.false_proofs
