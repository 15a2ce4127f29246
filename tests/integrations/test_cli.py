import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import vkpass
from vkpass.reporting import read_reports

MODEL = "my_models.py:build"
GOOD = "--pass my_passes.py:drop_clones"


def test_help_and_the_plugin_import_no_torch():
    program = (
        "import runpy, sys, vkpass.integrations.pytest.hooks\n"
        "sys.argv = ['vkpass', 'verify', '--help']\n"
        "try: runpy.run_module('vkpass', run_name='__main__')\n"
        "finally: assert 'torch' not in sys.modules"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Usage: vkpass verify" in run.stdout


@pytest.mark.parametrize(
    ("flags", "code", "text"),
    [
        (GOOD, 0, "drop_clones"),
        ("--pass my_passes:DropClones", 0, "DropClones"),
        ("--pass my_passes.py:subtract --stage post_grad", 1, "refuted"),
        ("--pass my_passes.py:raises", 1, 'raise KeyError("lost")'),
        ("--pass my_passes.py:exits", 1, "crashed"),
        ("--pass my_passes.py:idle", 5, "never fired"),
        ("--pass my_passes.py:idle --allow-unchanged", 0, "unchanged"),
        (f"{GOOD} --pass cleanup --optional cleanup", 0, "cleanup"),
        (f"{GOOD} --absent aten.clone --count aten.clone=-2 --count aten.add=1:1", 0, "proved"),
        (f"{GOOD} --pass my_passes.py:idle --optional my_passes.py:idle", 0, "idle"),
        (f"{GOOD} --present aten.clone", 1, "unmet expectation"),
        ("--pass my_passes.py:subtract --waive value=meant --domain 0=0,1", None, "meant"),
    ],
)
def test_verify_exits_with_its_verdict(cli, flags, code, text):
    run = cli(f"verify {MODEL} {flags}")
    assert code in (run.code, None), run.out + run.err
    assert text in run.out


def test_flags_reach_the_model_and_the_check(cli):
    flags = "--arg rows=7 --arg dtype=torch.float16 --device cpu --seed 3 --exact --donated 0"
    report = json.loads(cli(f"verify {MODEL} {GOOD} {flags} --json -").out)
    assert (report["seed"], report["options"]["exact"]) == (3, "True")
    assert report["declarations"] == ["input 0 is donated"]
    assert "f16[7, 4]" in json.dumps(report)


def test_what_the_user_prints_stays_out_of_the_results(cli):
    run = cli(f"verify my_models.py:noisy {GOOD} --json -")
    assert json.loads(run.out)["ok"]
    assert "from Python" in run.err
    assert "from below Python" in run.err


def test_every_format_goes_to_its_file(cli, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    formats = ("json", "junit", "markdown", "html")
    assert cli(f"verify {MODEL} {GOOD}", *(f"--{f}=out/r.{f}" for f in formats)).code == 0
    assert all("drop" in Path(f"out/r.{f}").read_text("utf-8") for f in formats)
    assert Path("summary.md").read_bytes().strip() == Path("out/r.markdown").read_bytes().strip()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"verify gone.py:build {GOOD}", "no such file: gone.py"),
        ("verify silu_mul", "did you mean 'silu-mul'"),
        (f"verify {MODEL}", "--pass"),
        (f"fuzz {MODEL}", "--pass"),
        (f"verify {GOOD}", "--pass needs a MODEL"),
        (f"verify {MODEL} --pass gone", "unknown pass 'gone'"),
        (f"verify {MODEL} --pass my_passes.py:os", "callable"),
        (f"verify my_models.py:raises {GOOD}", 'my_models.py:21: return {}["missing"]'),
        (f"verify my_models.py:no_args {GOOD}", "should return (model, args)"),
        (f"verify my_models.py:untraceable {GOOD}", "x.sum() > 0"),
        (f"verify torch.nn:ReLU {GOOD}", "name a function that returns"),
        (f"verify my_passes.py:idle {GOOD}", "missing a required argument"),
        (f"verify {MODEL} {GOOD} --arg row=1", "did you mean 'rows'"),
        (f"verify {MODEL} {GOOD} --arg rows", "KEY=VALUE"),
        (f"verify {MODEL} {GOOD} --device gpu", "unknown device"),
        (f"verify {MODEL} {GOOD} --inductor fallback_randm=true", "did you mean fallback_random"),
        (f"verify {MODEL} {GOOD} --inductor fallback_random=no", "true or false"),
        (f"verify {MODEL} {GOOD} --stage late", "--stage"),
        (f"verify {MODEL} {GOOD} --count aten.mm", "OP=AFTER"),
        (f"verify {MODEL} {GOOD} --json - --html -", "both write"),
        (f"verify {MODEL} {GOOD} --json .", "folder"),
        (f"verify {MODEL} {GOOD} --json my_models.py/r", "not a folder"),
        (f"verify {MODEL} {GOOD} --json my_models.py", "would overwrite"),
        (f"dump {MODEL} -o a.json --format dot", "name a folder"),
        (f"diff {MODEL}", "two saved graphs"),
        ("diff a.json b.json", "no such file: a.json"),
        ("diff my_models.py my_passes.py", "not valid JSON"),
        (f"check compare {MODEL}", "a dict with reference, candidate, args"),
        ("watch gone.py", "no such file"),
    ],
)
def test_bad_input_gets_a_short_error(cli, line, cause):
    run = cli(line)
    assert (run.code, run.out) == (2, "")
    assert cause in run.err
    assert "Traceback" not in run.err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_is_named(cli):
    assert "sees no GPU" in cli(f"verify {MODEL} {GOOD} --device cuda").err


def test_a_fault_of_vkpass_exits_3(cli, monkeypatch):
    monkeypatch.setattr(vkpass, "verify", lambda *args, **options: [][0])
    run = cli(f"verify {MODEL} {GOOD}")
    assert run.code == 3
    assert "IndexError" in run.err


def test_a_skipped_model_is_not_verified(cli):
    run = cli(f"verify my_models.py:skipped {GOOD}")
    assert run.code == 5
    assert "no checkpoint here" in run.out


def test_verify_with_no_model_runs_the_shipped_suite(cli, device):
    from vkpass.integrations.suite.config import read_suite
    from vkpass.models import SUITE

    name = read_suite(SUITE).cases[0].name
    run = cli(f"verify --device {device} --json report.json -k", name)
    assert run.code == 0, run.out
    assert read_reports("report.json")[0].name == name


def test_list_names_what_is_shipped(cli):
    run = cli("list")
    assert all(name in run.out for name in ("silu-mul", "defunctionalize", "state-migration"))
    assert "cannot be loaded" not in run.out
    assert "silu-mul" not in cli("list passes").out


@pytest.mark.parametrize("format", ["code", "table", "dot"])
def test_dump_prints_the_graph_around_each_pass(cli, format):
    before, after = cli(f"dump {MODEL} {GOOD} --format {format}").out.split("after drop_clones")
    assert "aten.clone" in before
    assert "aten.clone" not in after


def test_dump_prints_one_json_document(cli):
    assert len(json.loads(cli(f"dump my_models.py:noisy {GOOD} --format json").out)["graphs"]) == 2
    assert json.loads(cli(f"dump {MODEL} --format json").out)["format"] == "vkpass-graph"


def test_saved_graphs_give_the_same_diff_as_live_ones(cli):
    before, after = cli(f"dump {MODEL} {GOOD} --format json -o graphs").out.split()
    cli(f"dump {MODEL} {GOOD} -o last.json")
    assert "no structural difference" in cli("diff last.json", after).out
    saved, live = cli("diff", before, after), cli(f"diff {MODEL} {GOOD}")
    assert (saved.code, live.code) == (0, 0)
    assert saved.out.splitlines()[1:] == live.out.splitlines()[1:]
    assert "aten.clone" in live.out
    [difference] = json.loads(cli("diff --json -", before, after).out)["diffs"]
    assert (difference["copies_before"], difference["copies_after"]) == (2, 0)


@pytest.mark.parametrize(
    "line",
    [
        f"dump {MODEL} --pass my_passes.py:raises -o last.json",
        f"diff {MODEL} --pass my_passes.py:raises",
        f"diff {MODEL} {GOOD} --present aten.clone",
    ],
)
def test_dump_and_diff_fail_on_a_crash_or_an_unmet_expectation(cli, line):
    assert cli(line).code == 1
    assert not Path("last.json").exists()


KERNELS = """
import torch

def unwritten():
    return torch.empty_like, (torch.ones(4),)

def doubling(wrong_from=100):
    return {
        "reference": lambda x: x + x,
        "candidate": lambda x: x * (2 if len(x) < wrong_from else 3),
        "args": lambda rows: (torch.ones(rows),),
        "sweep": {"rows": [1, 2]},
    }
"""


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (f"memory {MODEL}", 0),
        ("memory my_kernels.py:unwritten", 1),
        ("triton gated-layer-norm --arg kernels=triton", 0),
        ("compare my_kernels.py:doubling --exact --arg wrong_from=3", 0),
        ("compare my_kernels.py:doubling --exact --arg wrong_from=3 --sweep rows=2,3", 1),
    ],
)
def test_the_kernel_checks(cli, line, code):
    if "triton" in line:
        pytest.importorskip("triton")
    Path("my_kernels.py").write_text(KERNELS)
    run = cli(f"check {line}")
    assert run.code == code, run.out + run.err


def test_check_determinism_gets_its_flags(cli, monkeypatch):
    # The real check compiles with Inductor, which is slow; tests/checks covers it.
    calls = []

    def spy(fn, args, **options):
        calls.append(options)
        return vkpass.Report("check_determinism")

    monkeypatch.setattr(vkpass, "check_determinism", spy)
    assert cli(f"check determinism {MODEL} --backward --seed 0").code == 0
    assert calls == [{"backward": True, "seed": 0}]


def test_files_stay_where_they_were_asked_for_when_a_model_changes_folder(cli, project):
    (project / "away").mkdir()
    Path("moves.py").write_text("import os\nfrom my_models import build\nos.chdir('away')\n")
    cli("verify moves.py:build -p my_passes.py:subtract --json r.json --reproducers found")
    assert (project / "r.json").exists() and list(project.glob("found/*.py"))
    assert not list((project / "away").iterdir())


def test_dump_does_not_pass_for_a_model_that_skips_or_exits(cli):
    Path("quits.py").write_text("import sys\ndef build():\n    return (lambda: sys.exit(0)), ()\n")
    assert cli("dump quits.py:build").code in (1, 2)
    skipped = cli("dump my_models.py:skipped")
    assert skipped.code == 5 and "Traceback" not in skipped.err


def test_check_memory_takes_out_arguments(cli):
    build = "def build():\n    return (lambda out: out[1:].zero_()), (torch.ones(4),)\n"
    Path("part.py").write_text(f"import torch\n{build}")
    assert cli("check memory part.py:build").code == 0
    assert cli("check memory part.py:build --out-argument 0").code == 1


@pytest.mark.parametrize(("name", "code"), [("fused_add_rms_norm", 0), ("short_residual", 1)])
def test_the_worked_kernel_examples_run(cli, name, code):
    assert cli(f"check memory vkpass.models.kernel_checks:{name}").code == code


def test_the_whole_suite_prints_a_table_and_only_the_reports_that_are_not_ok(cli, monkeypatch):
    Path("suite.toml").write_text(
        '[[case]]\nname = "sound"\nmodel = "my_models.py:build"\nmatrix = { rows = [1, 2] }\n'
        'passes = ["my_passes.py:drop_clones"]\n'
        '[[case]]\nname = "faulty"\nmodel = "my_models.py:build"\n'
        'passes = ["my_passes.py:subtract"]\n'
    )
    monkeypatch.setattr("vkpass.models.SUITE", Path("suite.toml").absolute())
    run = cli("verify")
    rows = [line.split()[:3] for line in run.out.splitlines()]
    assert run.code == 1
    assert ["sound", "2", "ok"] in rows and ["faulty", "1", "failed"] in rows
    assert "subtract" in run.out and "drop_clones" not in run.out
    assert "drop_clones" in cli("verify -v").out
