from dataclasses import replace

import pytest

from vkpass.results import (
    Counterexample,
    Finding,
    Kind,
    Label,
    Place,
    Report,
    Role,
    new_findings,
    of_new_kinds,
)


@pytest.mark.parametrize(
    ("label", "text"),
    [
        (Label.output(2), "output[2]"),
        (Label(Role.GRADIENT, "x"), "gradient of x"),
        (Label(Role.STORAGE, "x"), "the storage of x after the call"),
        (Label(Role.OUTPUT, "output", first_call=True), "output of the first call"),
        (Label(Role.STATEFUL_ARGUMENT, "1 (op)", 0), "argument 0 of stateful call 1 (op)"),
    ],
)
def test_a_label_prints_as_reports_store_it(label, text):
    assert str(label) == text


def test_labels_of_different_roles_are_different_keys():
    labels = {Label(role, "x") for role in Role}
    assert len(labels) == len(Role) and all(map(str, labels))


def test_only_an_item_of_a_returned_sequence_has_a_position():
    assert Label(Role.OUTPUT, "output[12]['a']").output_position == 12
    assert Label(Role.OUTPUT, "output['a'][1]").output_position is None
    assert Label(Role.UPDATED, "output[1]").output_position is None


def test_labels_and_places_are_stored_as_strings():
    finding = Finding(Kind.VALUE, "differs", counterexample=Counterexample("given inputs"))
    finding.counterexample.point_at(Label.output(0))
    finding.point_at(Place("add", "layers.1"))
    assert (finding.label, finding.node_name) == (Label.output(0), "add")
    (stored,) = Report.from_json(Report("verify", findings=[finding]).to_json()).findings
    assert (stored.node, stored.counterexample.where) == ("add in layers.1", "output[0]")


def test_added_context_does_not_make_a_finding_new():
    finding = Finding(Kind.SCHEMA, "op writes x")
    reworded = replace(finding, kind=Kind.BASELINE_MISMATCH, message="in layer 1, op writes x")
    assert new_findings([finding], [reworded]) == []
    assert new_findings([finding, reworded], []) == [finding]


def test_a_message_inside_another_does_not_hide_its_finding():
    short, longer = Finding(Kind.SCHEMA, "op writes x"), Finding(Kind.SCHEMA, "op writes x2")
    assert new_findings([short], [longer]) == [short]


def test_a_warning_does_not_hide_a_refutation_of_its_kind():
    warning, refutation = Finding(Kind.VALUE, "a", None), Finding(Kind.VALUE, "b")
    assert of_new_kinds([replace(warning, message="c"), refutation], [warning]) == [refutation]
