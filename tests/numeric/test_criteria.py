import pytest
import torch

from vkpass.numeric.comparing.blocks import Runs
from vkpass.numeric.comparing.comparison import Comparison, FurtherRuns
from vkpass.numeric.comparing.counterexample import counterexample
from vkpass.numeric.comparing.criteria import BITS, Tolerance
from vkpass.numeric.comparing.faults import JudgedRun
from vkpass.numeric.comparing.float64 import FLOAT64_METHOD
from vkpass.numeric.comparing.paired_run import Pair
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.inputs.trials import Trial
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.results import Kind, Label
from vkpass.values.example import Example

X = torch.linspace(1, 2, 128)
NAN = torch.tensor([torch.nan])


@pytest.mark.parametrize(
    ("criterion", "sound", "wrong"),
    [
        (BITS, X.clone(), X.nextafter(X + 1)),
        (Tolerance(rtol=1e-2), X * 1.005, X * 1.02),
        (Tolerance(atol=0.5), X + 0.4, X + 0.6),
        (FLOAT64_METHOD, X.nextafter(X + 1), X * 1.001),
    ],
)
def test_a_criterion_accepts_only_what_it_allows(criterion, sound, wrong):
    assert criterion.fault(X, sound) is None
    assert criterion.fault(X, wrong)
    assert criterion.fault(X, torch.full_like(X, torch.nan))
    assert criterion.fault(X, wrong, defined=torch.zeros(128, dtype=torch.bool)) is None


def test_bits_tell_the_zeros_apart_but_not_the_nans():
    assert BITS.fault(torch.zeros(1), -torch.zeros(1)).kind == Kind.BITS
    assert BITS.fault(NAN, (NAN.view(torch.int32) + 1).view(torch.float32)) is None


def test_a_tolerance_does_not_apply_to_integers():
    assert Tolerance(atol=2).fault(torch.tensor([1]), torch.tensor([2]))


def test_faults_names_each_tensor_or_float_that_fails():
    expected, actual = (
        {Label.output(i): value for i, value in enumerate(values)}
        for values in ([X, X, 1.0], [X, -X, 2.0])
    )
    failed = [label for label, _ in BITS.faults(expected, actual)]
    assert failed == [Label.output(1), Label.output(2)]


@pytest.mark.parametrize(
    ("criterion", "passes"),
    [(FLOAT64_METHOD, False), (Tolerance(rtol=1e-4), False), (Tolerance(rtol=1e-2), True)],
)
def test_a_paired_run_is_judged_by_the_criterion_that_it_is_given(criterion, passes):
    functions = (lambda x: x * 2), (lambda x: x * 2.002)
    sides = (GraphSubject(torch.fx.symbolic_trace(function)) for function in functions)
    run = JudgedRun(Pair(*sides, Example([X], ["x"])), [X], Conditions(), criterion)
    (label,) = run.unequal
    assert (run.fault(label, Trial(TrialKind.GIVEN, lambda _: [X])) is None) == passes


def test_a_counterexample_describes_an_input_whose_values_cannot_be_read():
    unreadable = torch.zeros(4, dtype=torch.uint8).view(torch.uint4)
    example = counterexample("given inputs", 0, ["x"], [unreadable])
    assert example.names == ("x",) and "uint4" in example.described[0]


def spoilt(oracle, rows, by):
    noise = torch.randn(oracle.shape, generator=torch.Generator().manual_seed(rows.start))
    result = oracle * (1 + 1e-4 * noise)
    result[rows] += by * noise[rows]
    return result.float()


@pytest.mark.parametrize(
    ("scale", "rows", "by", "is_fault"),
    [
        pytest.param(1, slice(8, 24), 0.1, False, id="flips of its own"),
        pytest.param(1, slice(8, 24), 1.0, True, id="larger errors"),
        pytest.param(1, slice(8, 64), 0.1, True, id="many more rows"),
        pytest.param(1e4, slice(8, 24), 0.1, True, id="the reference errs in huge rows"),
        pytest.param(1e-4, slice(8, 24), 0.1, True, id="the reference errs in tiny rows"),
    ],
)
def test_bad_rows_are_excused_only_if_the_reference_has_their_equals(scale, rows, by, is_fault):
    oracle = torch.ones(64, 64, dtype=torch.float64)
    oracle[:8] *= scale
    reference = spoilt(oracle, slice(0, 8), 0.15 * min(scale, 1))
    candidate = torch.cat([reference[:8], spoilt(oracle, rows, by)[8:]])
    trial = Trial(TrialKind.GIVEN, lambda _: (), audit=True)

    def has_fault(nearby):
        further = FurtherRuns(candidate=lambda amount: [nearby])
        return Comparison(Runs(reference, candidate, oracle), trial, further).fault() is not None

    assert has_fault(nearby=oracle.float()) == is_fault
    assert has_fault(nearby=candidate)  # no flip stays the same on nearby inputs
