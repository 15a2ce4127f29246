"""Random programs and mutants of them. Every proved pair is run for real."""

from tests.prover import programs
from tests.prover.programs import Tally, try_program
from vkpass.prover import Proof


def test_no_mutant_is_falsely_proved():
    tally = Tally()
    for seed in range(40):
        try_program(seed, 8, tally)
    assert not tally.false_proofs
    assert tally.counts["functionalized", "proved", "equal"] >= 39
    assert tally.counts["mutant", "proved", "equal"] > 100
    assert tally.counts["mutant", "not proved", "different"] > 100


def test_a_prover_that_proves_everything_is_caught(monkeypatch):
    monkeypatch.setattr(programs, "prove", lambda *graphs, inputs: Proof(True))
    tally = Tally()
    for seed in range(3):
        try_program(seed, 8, tally)
    assert tally.false_proofs
