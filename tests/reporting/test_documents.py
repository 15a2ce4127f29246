import dataclasses
import json
import subprocess
import sys
from enum import Enum
from importlib.resources import files
from pathlib import Path
from types import UnionType
from typing import get_args, get_origin

import pytest
import torch
from jsonschema import Draft202012Validator

from tests.reporting import examples
from vkpass import Report, UsageError, reporting, verify
from vkpass.results.serial import stored_fields

SAMPLES = Path(__file__).parent / "samples" / "v1"
SCHEMA = json.loads(files("vkpass.reporting").joinpath("report.schema.json").read_text())
VALIDATOR = Draft202012Validator(SCHEMA)
SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean"}


def expected_schema(hint, definitions):
    """What the schema should say of a type. Fills `definitions` with the types that it names."""
    origin, members = get_origin(hint), get_args(hint)
    if origin is UnionType:
        inner = expected_schema(members[0], definitions)
        if "$ref" in inner:
            return {"anyOf": [inner, {"type": "null"}]}
        return {**inner, "type": [inner["type"], "null"]}
    if origin is list:
        return {"type": "array", "items": expected_schema(members[0], definitions)}
    if origin is dict:
        return {"type": "object", "additionalProperties": expected_schema(members[1], definitions)}
    if hint in SCALARS:
        return {"type": SCALARS[hint]}
    if issubclass(hint, Enum):
        definitions[hint.__name__] = sorted(member.value for member in hint)
    else:
        fields = stored_fields(hint).items()
        definitions[hint.__name__] = {name: expected_schema(t, definitions) for name, t in fields}
    return {"$ref": f"#/$defs/{hint.__name__}"}


def test_the_schema_describes_exactly_the_dataclasses():
    Draft202012Validator.check_schema(SCHEMA)
    expected, stated = {}, {}
    expected_schema(Report, expected)
    for name, definition in SCHEMA["$defs"].items():
        stated[name] = sorted(definition.get("enum", [])) or {
            key: {word: value for word, value in rule.items() if word != "description"}
            for key, rule in definition["properties"].items()
        }
    del stated["Suite"]
    for derived in ("format", "version", "verdict", "ok"):
        del stated["Report"][derived]
    assert stated == expected


@pytest.mark.parametrize("reports", [examples.refuted(), examples.one_of_each(), []])
def test_what_is_written_fits_the_schema_and_reads_back(tmp_path, reports):
    path = tmp_path / "out.json"
    reporting.write(reports, "json", path)
    VALIDATOR.validate(json.loads(path.read_text()))
    assert reporting.read_reports(path) == (reports if isinstance(reports, list) else [reports])


def test_real_reports_fit_the_schema_and_render_the_same_when_read_back(tmp_path):
    def wrong_bound(graph):
        [node] = graph.find_nodes(op="call_function", target=torch.ops.aten.clamp.default)
        node.update_arg(1, float("-inf"))

    def raises(graph):
        raise KeyError("<val>")

    x = torch.ones(4, 8)
    x[1, 2] = -3
    passes = [wrong_bound, raises, lambda graph: None]
    live = [verify(lambda x: x.clamp(0.0) * 2, (x,), [each]) for each in passes]
    assert [report.verdict for report in live] == ["refuted", "crashed", "unchanged"]
    reporting.write(live, "json", tmp_path / "suite.json")
    VALIDATOR.validate(json.loads((tmp_path / "suite.json").read_text()))
    stored = reporting.read_reports(tmp_path / "suite.json")
    for format in reporting.FORMATS:
        assert reporting.render(stored, format) == reporting.render(live, format)
    assert 'd="M2 1h1v1h-1z"' in reporting.render(stored, "html")  # the one wrong element


def test_the_schema_rejects_a_wrong_value_deep_in_a_suite():
    suite = json.loads(reporting.render([examples.refuted()], "json"))
    suite["reports"][0]["steps"][2]["findings"][0]["counterexample"]["index"] = ["2"]
    assert not VALIDATOR.is_valid(suite)


def test_a_suite_is_ok_only_if_it_checked_something_and_all_is_well():
    def ok(reports):
        return json.loads(reporting.render(reports, "json"))["ok"]

    assert ok([examples.passing()])
    assert not ok([])
    for case in examples.one_of_each():
        assert ok([examples.passing(), case]) == case.ok


@pytest.mark.parametrize("format", reporting.FORMATS)
def test_reports_read_back_render_like_the_live_ones(tmp_path, format):
    live = [*examples.one_of_each(), examples.saturated("\x00\ud800<é>")]
    reporting.write(live, "json", tmp_path / "suite.json")
    stored = reporting.read_reports(tmp_path / "suite.json")
    assert reporting.render(stored, format) == reporting.render(live, format)


def test_version_1_files_still_read_and_validate():
    [report] = reporting.read_reports(SAMPLES / "report.json")
    assert (report.name, report.verdict, report.seed) == ("norm-fusion", "refuted", 3)
    step = report.steps[2]
    assert step.findings[0].counterexample.error_map[1] == [0.0, 1.0, 1.0, 0.5]
    assert step.diff.hunks[0].after[2].inputs == ["empty", "add", "weight"]
    suite = reporting.read_reports(SAMPLES / "suite.json")
    assert [case.exit_code for case in suite] == [1, 5, 5, 1, 5]
    for name in ("report.json", "suite.json"):
        VALIDATOR.validate(json.loads((SAMPLES / name).read_text()))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda suite: suite.update(version=2), "version 2 is newer"),
        (lambda suite: suite.update(format="other"), "not a vkpass-report file"),
        (lambda suite: suite.update(reports={}), "reports should be a list"),
        (lambda suite: suite["reports"][1].update(version=9), r"reports\[1\]: .*newer"),
        (lambda suite: suite["reports"][1]["steps"][0].update(verdict="fine"), "unknown value"),
        (lambda suite: suite["reports"][0]["steps"][0].pop("name"), "incomplete"),
        (lambda suite: suite["reports"][2].pop("steps"), r"reports\[2\]: .*ok"),
        (lambda suite: suite["reports"][0].update(notes=[1]), "should be a str"),
    ],
)
def test_a_bad_document_is_named_with_the_cause(tmp_path, spoil, cause):
    suite = json.loads(reporting.render(examples.one_of_each(), "json"))
    spoil(suite)
    (tmp_path / "shard.json").write_text(json.dumps(suite))
    with pytest.raises(UsageError, match=rf"shard\.json: .*{cause}"):
        reporting.read_reports(tmp_path / "shard.json")


def test_rendering_leaves_the_report_alone():
    report = examples.refuted()
    for format in reporting.FORMATS:
        reporting.render(report, format)
    assert dataclasses.asdict(report) == dataclasses.asdict(examples.refuted())


def test_reading_and_rendering_import_no_torch():
    script = (
        "import sys; from vkpass import reporting as r; reports = r.read_reports(sys.argv[1]);"
        "[r.render(reports, format) for format in r.FORMATS]; r.show(reports);"
        "assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script, SAMPLES / "report.json"]
    assert "1 case: 1 failed" in subprocess.check_output(command, text=True)
