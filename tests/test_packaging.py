"""A wheel, an sdist and a git URL each install outside the checkout and do the main job."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ("pyproject.toml", "README.md", "vkpass", "passes", "models")

MAIN_JOB = """
import sys, vkpass
from vkpass.integrations.cli import main
assert vkpass.__file__.startswith(sys.argv[1]), vkpass.__file__
sys.argv[1:] = "verify silu-mul --pass functionalize --pass defunctionalize --html out.html".split()
main()
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=skipped)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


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


SOURCES_OF = {
    "wheel": lambda checkout: built(checkout, "wheel", "*.whl"),
    "sdist": lambda checkout: built(checkout, "sdist", "*.tar.gz"),
    "git": git_url,
}


@pytest.mark.parametrize("kind", SOURCES_OF)
def test_an_install_does_the_main_job(kind, checkout, tmp_path):
    site = tmp_path / "site"
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile")
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        *offline,
        "--target",
        site,
        SOURCES_OF[kind](checkout),
    )
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"vkpass", "bin"}
    for shipped in ("py.typed", "models/suite.toml", "reporting/report.schema.json"):
        assert (site / "vkpass" / shipped).is_file()
    environment = {**os.environ, "PYTHONPATH": str(site)}
    printed = run(sys.executable, "-c", MAIN_JOB, site, cwd=tmp_path, env=environment)
    assert printed.count("proved") >= 2 and "defunctionalize" in (tmp_path / "out.html").read_text()
