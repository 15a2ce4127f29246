"""How the HTML report scales: each large case against a small one, in one run.

Needs chromium on PATH. Rendering is in CPU seconds. Opening is by the wall clock and includes
starting the browser. Each is the least of several tries.
"""

import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).parents[1]))  # the reports come from the tests

from tests.reporting import examples
from tests.reporting.browser import probe
from vkpass import reporting

TRIES = 3
LAY_OUT = 'return {height: page.document.body.offsetHeight, elements: all("*").length};'


def least(clock, work):
    def once():
        start = clock()
        work()
        return clock() - start

    return min(once() for _ in range(TRIES))


def open_in_chromium(page):
    with tempfile.TemporaryDirectory() as folder:
        probe(Path(folder), [(page, LAY_OUT)])


def measure(reports):
    page = reporting.render(reports, "html")
    rendering = least(time.process_time, lambda: reporting.render(reports, "html"))
    opening = least(time.perf_counter, lambda: open_in_chromium(page))
    return len(page.encode()) // 1024, rendering, opening


def main():
    cases = {
        "one small report": examples.refuted(),
        "one hunk of 9,000 nodes": examples.one_huge_hunk(),
        "a watch of 600 steps": examples.long_watch(),
        "a suite of 200 cases": [examples.refuted(f"case-{n}") for n in range(200)],
    }
    rows = [[name, *measure(reports)] for name, reports in cases.items()]
    rows = [[*row, row[-1] / rows[0][-1]] for row in rows]
    print(tabulate(rows, ["", "KiB", "render (s)", "open (s)", "open / small"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
