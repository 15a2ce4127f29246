"""Look at local pages through headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--allow-file-access-from-files",
]

# A report's security policy forbids added scripts, so each is probed from a frame around it.
HARNESS = """<!doctype html><meta charset="utf-8"><body>{frames}<script>
const probes = [{probes}];
addEventListener("load", () => {{
  const results = probes.map((probe, at) => {{
    const page = frames[at];
    const all = (selector) => [...page.document.querySelectorAll(selector)];
    const seen = (selector) => all(selector).filter((element) => element.checkVisibility());
    try {{ return probe(page, all, seen); }} catch (error) {{ return {{error: error.stack}}; }}
  }});
  document.body.innerHTML = "<pre></pre>";
  document.querySelector("pre").textContent = JSON.stringify(results);
}});
</script>"""


def find_chromium():
    found = shutil.which("chromium") or shutil.which("chromium-browser")
    if not found:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("needs chromium on PATH")
    return found


def probe(folder, pages, *, width=1280, dark=False):
    """Open each (HTML, JavaScript function body) in one browser, and return what the bodies do.

    A body sees the window as `page`, and finds elements with `all` and, if visible, `seen`.
    """
    frames = ""
    for at, (text, _) in enumerate(pages):
        (folder / f"{at}.html").write_text(text, encoding="utf-8")
        frames += f'<iframe src="{at}.html" width="{width}" height="800"></iframe>'
    probes = ", ".join(f"(page, all, seen) => {{ {body} }}" for _, body in pages)
    harness = folder / "harness.html"
    harness.write_text(HARNESS.format(frames=frames, probes=probes), encoding="utf-8")
    command = [find_chromium(), *FLAGS, f"--user-data-dir={folder / 'profile'}"]
    command.append(f"--blink-settings=preferredColorScheme={int(not dark)}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command += ["--dump-dom", harness.as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)
    printed = re.search(r"<body><pre>(.*)</pre>", done.stdout, re.S)
    assert printed, done.stderr
    results = json.loads(html.unescape(printed[1]))
    assert not [result for result in results if "error" in result]
    return results
