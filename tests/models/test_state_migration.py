import pytest
import torch

import vkpass
from vkpass.models import state_migration as example


def test_the_kernel_is_byte_identical_and_its_hidden_writes_are_a_warning(device):
    report = vkpass.compare(**example.build(device=device))
    report.assert_ok()
    (warning,) = report.steps[0].findings
    assert (warning.kind, warning.verdict) == ("hidden-write", None)
    assert report.figures["points compared"] == 9


def test_the_reference_moves_what_it_should():
    state, table, *moves = example.inputs(4, 1)
    conv, temporal = state.conv[2].clone(), state.temporal[2].clone()
    for blocks, source, destination in ((table[0], 0, 4), (table[1], 2, 3)):
        conv[blocks[destination], :3] = conv[blocks[source], 1:]
        temporal[blocks[destination]] = temporal[blocks[source + 1]]
    example.reference(state, table, *moves)
    assert torch.equal(state.conv[2], conv) and torch.equal(state.temporal[2], temporal)


def ignores_the_bias(state, table, sources, destinations, biases):
    example.migrate(state, table, sources, destinations, torch.zeros_like(biases))


def moves_from_a_negative_column(state, table, sources, destinations, biases):
    example.migrate(state, table, sources.clamp(min=0), destinations, biases)


def skips_the_last_layer(state, *moves):
    example.migrate(state._replace(conv=state.conv[:-1]), *moves)


def also_writes_the_spare_block(state, table, *moves):
    example.migrate(state, table, *moves)
    blocks = len(state.conv[0])
    spare = table[:1].clone()
    spare[0, -1] = blocks * (blocks - 1) // 2 - table.sum()
    example.migrate(state, spare, *(values[:1] for values in moves))


@pytest.mark.parametrize(
    ("twin", "smallest"),
    [
        (ignores_the_bias, "requests=1, bias=1"),
        (moves_from_a_negative_column, "requests=4, bias=0"),
        (skips_the_last_layer, "requests=1, bias=0"),
        (also_writes_the_spare_block, "requests=1, bias=0"),
    ],
)
def test_faulty_twins_are_refuted_at_their_smallest_point(twin, smallest, device):
    pieces = {**example.build(device=device), "candidate": twin}
    finding = vkpass.compare(**pieces, hard_inputs=False).steps[0].findings[0]
    assert (finding.kind, finding.verdict) == ("mutation", "refuted")
    assert finding.message.startswith(f"at {smallest}: state")


def test_the_users_pools_are_not_written_and_returned_addresses_compare_equal(device):
    def returning_addresses(function):
        return lambda state, *moves: function(state, *moves) or state.conv_addresses + 2

    args = example.inputs(2, 1, device=device)
    before = args[0].conv[0].clone()
    sides = map(returning_addresses, (example.reference, example.migrate))
    vkpass.compare(*sides, args, exact=True).assert_ok()
    assert torch.equal(args[0].conv[0], before)


def test_pools_that_are_not_among_the_arguments_are_unknown_and_stay_unwritten(device):
    state, *moves = example.inputs(2, 1, device=device)
    hidden, before = [state], state.conv[0].clone()

    def through(function):
        return lambda conv, temporal: function(hidden[0], *moves)

    report = vkpass.compare(through(example.reference), through(example.migrate), state[2:])
    assert report.verdict == "unknown" and "not among the arguments" in str(report)
    assert torch.equal(state.conv[0], before)
