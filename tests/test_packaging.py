"""Each way to install vkpass has the shipped passes and models, and does the main job."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ("pyproject.toml", "README.md", "vkpass", "passes", "models")

MAIN_JOB = [
    "verify",
    "silu-mul",
    "--pass",
    "functionalize",
    "--pass",
    "defunctionalize",
    "--html",
    "out.html",
]
WHERE = "import vkpass.passes as p, vkpass.models as m; print(p.__file__, m.__file__, sep='\\n')"
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    folder.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=skipped)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def test_the_sources_hold_no_symbolic_link(checkout):
    """pip unpacks a link in a zip as a text file, and so does git on Windows."""
    assert not [path for path in checkout.rglob("*") if path.is_symlink()]


def built(checkout, kind, pattern):
    run(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", cwd=checkout)
    return str(next((checkout / "dist").glob(pattern)))


def git_url(checkout):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", "init", cwd=checkout)
    run("git", "add", *SOURCES, cwd=checkout)
    run("git", *identity, "commit", "-m", "All", cwd=checkout)
    return f"git+{checkout.as_uri()}"


def zipped(checkout):
    return shutil.make_archive(checkout.with_name("main"), "zip", checkout.parent, checkout.name)


SOURCES_OF = {
    "wheel": lambda checkout: built(checkout, "wheel", "*.whl"),
    "sdist": lambda checkout: built(checkout, "sdist", "*.tar.gz"),
    "git": git_url,
    "zip": zipped,
}


def shipped_folders(python, **options):
    return [Path(file).parent for file in run(python, "-c", WHERE, **options).splitlines()]


def assert_does_the_main_job(python, folder, environment):
    printed = run(python, "-m", "vkpass", *MAIN_JOB, cwd=folder, env=environment)
    assert printed.count("proved") >= 2 and "defunctionalize" in (folder / "out.html").read_text()


@pytest.mark.parametrize("kind", SOURCES_OF)
def test_an_install_does_the_main_job(kind, checkout, tmp_path):
    site, source = tmp_path / "site", SOURCES_OF[kind](checkout)
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, source)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"vkpass", "bin"}
    for shipped in ("py.typed", "models/suite.toml", "reporting/report.schema.json"):
        assert (site / "vkpass" / shipped).is_file()
    environment = {**os.environ, "PYTHONPATH": str(site)}
    found = shipped_folders(sys.executable, cwd=tmp_path, env=environment)
    assert found == [site / "vkpass/passes", site / "vkpass/models"]
    assert_does_the_main_job(sys.executable, tmp_path, environment)


def test_an_editable_install_does_the_main_job(checkout, tmp_path):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # The new environment borrows the packages of this one, but not its vkpass or its .pth files.
    [site] = (tmp_path / "venv").glob("lib/*/site-packages")
    borrowed = [path for path in sys.path if Path(path).name.endswith("-packages")]
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(python, "-m", "pip", "install", *OFFLINE, "-I", "--editable", checkout, env=environment)

    # From the root of any checkout, Python must find that checkout's own folders.
    for folder, root in ((tmp_path, checkout), (checkout, checkout), (ROOT, ROOT)):
        found = shipped_folders(python, cwd=folder, env=environment)
        assert found == [root / "passes", root / "models"]
    assert_does_the_main_job(python, tmp_path, environment)


@pytest.mark.parametrize(
    ("file", "imported"),
    [("passes/cleanup.py", "vkpass.prover"), ("vkpass/verifying.py", "vkpass.models.ops")],
)
def test_lint_sees_the_shipped_passes_and_models(file, imported, checkout):
    pytest.importorskip("importlinter")
    (checkout / "tools").mkdir()
    script = shutil.copy(ROOT / "tools/lint_package.sh", checkout / "tools")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path}
    command = [script, "--version"]  # The flag goes to mypy, which would take a minute.
    run(*command, env=environment)
    with (checkout / file).open("a") as source:
        source.write(f"import {imported}\n")
    planted = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert planted.returncode and imported in planted.stdout
