import random
import re
from itertools import combinations

import pytest

from tests.reporting import examples
from tests.reporting.browser import probe
from vkpass import reporting
from vkpass.reporting.page import changes
from vkpass.reporting.page.error_map import SHADES, picture
from vkpass.reporting.page.layout import draw
from vkpass.results import Diff, Hunk, Step, Verdict

ONE_REPORT = """
  const texts = (selector) => seen(selector).map((element) => element.textContent.trim());
  const map = seen(".error-map svg")[0];
  const cell = (x, y) => [...map.children].find((p) => p.isPointInFill({x: x + .5, y: y + .5}));
  const facts = {
    pipeline: texts(".lane a").map((text) => text.split(/\\s+/).slice(0, 2)),
    before: texts("figure.before .node text:first-of-type"),
    after: texts("figure.after :is(.node, .blamed) text:first-of-type"),
    blamed: texts("svg .blamed .caption"),
    added: texts("ins"),
    marked: texts("mark"),
    counts: seen(".counts tr").map((row) => row.innerText.trim().split("\\t")),
    cells: [cell(0, 0), cell(3, 0), cell(1, 1)].map((path) => path?.classList[0] ?? null),
    spilling: seen("svg g").filter((box) => [...box.querySelectorAll("text")].some(
      (text) => text.getBBox().width > box.querySelector("rect").getBBox().width)).length,
    open: all(".step[open]").map((step) => step.id),
  };
  all(".lane a.proved")[0].click();
  return {...facts, opened: all(".step[open]").map((step) => step.id)};
"""
SUITE = """
  const names = () => seen(".case > summary .name").map((name) => name.textContent);
  const [search, problems] = all(".filters input");
  const everything = names();
  problems.click();
  const notOk = names();
  problems.click();
  search.value = "CASE-19 fuse";
  search.dispatchEvent(new page.Event("input", {bubbles: true}));
  return {everything, notOk, found: names(), counter: all("output")[0].value};
"""
SIZE = """
  return {elements: all("*").length, lanes: seen(".lane").length, idle: all(".columns li").length,
          findings: seen(".finding").length, blamed: seen("svg .blamed").map((g) => g.textContent),
          listed: all(".whole pre").map((pre) => pre.textContent.split("\\n").length)};
"""
SHAPE = """
  const markup = all("*:not(mark)").map((e) => `${e.tagName} ${e.getAttributeNames()}`).join();
  return {markup, name: all(".case .name")[0].textContent, tooltip: all(".dots i")[0].title};
"""
LOOK = """
  all("details").forEach((details) => details.open = true);
  const root = page.document.documentElement, style = page.getComputedStyle(page.document.body);
  const level = (colour) => Number(colour.match(/\\d+/)[0]);
  return {ink: level(style.color), paper: level(style.backgroundColor),
          overflow: root.scrollWidth - root.clientWidth};
"""


def page(reports):
    return reporting.render(reports, "html")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    suite = [*(examples.passing(f"case-{n}") for n in range(193)), *examples.one_of_each()]
    pages = {
        "one": (page(examples.refuted()), ONE_REPORT),
        "suite": (page(suite), SUITE),
        "watch": (page(examples.long_watch()), SIZE),
        "huge": (page(examples.one_huge_hunk()), SIZE),
        "look": (page(examples.one_of_each()), LOOK),
        **{text: (page([examples.saturated(text)]), SHAPE) for text in ["x", *examples.HOSTILE]},
    }
    results = probe(tmp_path_factory.mktemp("pages"), list(pages.values()))
    return dict(zip(pages, results, strict=True))


def test_the_pipeline_gives_each_verdict_and_leads_to_its_step(seen):
    one = seen["one"]
    assert one["pipeline"] == [
        ["eliminate-noops", "unchanged"],
        ["cleanup", "proved"],
        ["fuse-norm", "refuted"],
    ]
    assert (one["open"], one["opened"]) == (["c1-s2"], ["c1-s2", "c1-s1"])


def test_the_change_is_drawn_listed_and_counted(seen):
    one, [hunk] = seen["one"], examples.fusion().hunks
    assert one["before"] == [node.op for node in hunk.before]
    assert one["after"] == [node.op for node in hunk.after]
    assert one["blamed"] == ["norm: bf16[8, 64]"]
    assert one["spilling"] == 0
    assert one["added"] == [node.text for node in hunk.after]
    assert one["marked"] == [", alpha=2"]
    assert ["aten.mul", "4", "0", "-4"] in one["counts"]
    assert ["copies", "1", "2", "+1"] in one["counts"]


def test_the_error_is_drawn_where_it_lies(seen):
    assert seen["one"]["cells"] == [None, "shade1", f"shade{SHADES}"]


def test_a_suite_puts_problems_first_and_can_be_filtered(seen):
    suite = seen["suite"]
    assert len(suite["everything"]) == 200
    assert suite["notOk"] == ["norm-fusion", "crash", "unmet", "undecided", "idle", "gpu-only"]
    assert suite["everything"][:6] == suite["notOk"]
    assert suite["found"] == ["case-19", "case-190", "case-191", "case-192"]
    assert suite["counter"] == "4 of 200 shown"


def test_a_long_watch_opens_on_its_fault_and_still_lists_every_step(seen):
    assert [seen["watch"][key] for key in ("lanes", "findings", "idle")] == [1, 1, 563]


def test_a_huge_hunk_is_drawn_around_its_fault_and_listed_whole(seen):
    huge = seen["huge"]
    assert huge["elements"] < 2000
    assert huge["listed"] == [9000, 9000]
    assert [text.split()[0] for text in huge["blamed"]] == ["n7000"]


@pytest.mark.parametrize("text", examples.HOSTILE)
def test_users_text_stays_text(seen, text):
    assert seen[text]["name"] == text
    assert seen[text]["tooltip"] == f"{text}: refuted"
    assert seen[text]["markup"] == seen["x"]["markup"]


def test_the_page_follows_the_colour_scheme_and_fits_a_phone(seen, tmp_path):
    [dark] = probe(tmp_path, [(page(examples.one_of_each()), LOOK)], width=400, dark=True)
    assert seen["look"]["ink"] < 64 < 192 < seen["look"]["paper"]
    assert dark["paper"] < 64 < 192 < dark["ink"]
    assert seen["look"]["overflow"] == dark["overflow"] == 0


def test_the_page_refers_to_nothing_outside_itself():
    text = page(examples.one_of_each())
    assert not re.search(r"https?:|url\(|@import|\bsrc=", text)
    links = set(re.findall(r'href="([^"]*)"', text)) - {"data:,"}
    assert links
    assert links <= {f"#{name}" for name in re.findall(r'\bid="([^"]*)"', text)}


def test_a_crowded_page_spends_its_room_on_the_worst_step():
    hunk = examples.one_huge_hunk(size=400).steps[0].diff.hunks[0]
    crowd = [Step("p", Verdict.PROVED, diff=Diff({}, {}, [hunk] * 20)) for _ in range(40)]
    worst = Step("q", Verdict.REFUTED, diff=Diff({}, {}, [Hunk([], hunk.after)]))
    changes_of = changes.present([*crowd, worst])
    sides = [s for step in crowd for c in changes_of(step) for s in (c.before, c.after)]
    assert changes_of(worst)[0].after.drawing
    assert sum(len(side.shown) for side in sides if side.drawing) <= changes.PAGE_NODES
    assert sum(side.total for side in sides if side.code) <= changes.PAGE_LINES
    assert "20 more changes in the JSON report" in page(examples.report("r", *crowd))


@pytest.mark.parametrize("seed", range(20))
def test_a_drawing_has_every_edge_pointing_down_and_no_overlap(seed):
    rng = random.Random(seed)
    names, nodes = ["x", "y", "z"], []
    for at in range(rng.randint(1, changes.DRAWN_NODES)):
        inputs = rng.sample(names, rng.randint(0, 3))
        nodes.append(examples.node(f"n{at}", "op" * rng.randint(1, 30), *inputs, value=""))
        names.append(f"n{at}")
    drawing = draw(nodes)
    boxes = {box.caption or box.label: box for box in drawing.boxes}
    edges = [(boxes[name], boxes[node.name]) for node in nodes for name in node.inputs]
    assert all(source.top + source.height < user.top for source, user in edges)
    assert drawing.arrowheads.count("M") == len(edges)
    for box in drawing.boxes:
        assert box.width / 2 <= box.x <= drawing.width - box.width / 2
        assert 0 <= box.top <= drawing.height - box.height
    for a, b in combinations(drawing.boxes, 2):
        assert a.rank != b.rank or abs(a.x - b.x) > (a.width + b.width) / 2


def test_what_follows_an_in_place_op_is_drawn_below_it():
    write, read = examples.node("w", "engine.norm_", "x", value=""), examples.node("r", "sin", "x")
    tops = {box.label: box.top for box in draw([write, read]).boxes}
    assert tops["x"] < tops["engine.norm_"] < tops["sin"]


def test_a_wrapped_op_is_drawn_by_the_name_inside():
    wrapped = examples.node("call", "auto_functionalized_v2(engine.static_fp8_quant.default)")
    assert draw([wrapped]).boxes[0].label == "(engine.static_fp8_quant.default)"


def test_a_node_with_thousands_of_inputs_draws_a_few():
    drawing = draw([examples.node("cat", "aten.cat", *(f"x{n}" for n in range(3000)))])
    assert len(drawing.boxes) == 9
    assert "2,993 more" in [box.label for box in drawing.boxes]


def test_an_odd_error_map_still_makes_a_picture_or_none():
    assert picture(None) is picture([]) is picture([[]]) is None
    odd = picture([[float("nan"), float("inf"), -1.0], [0.0], *[[0.0] * 500] * 500])
    assert (odd.rows, odd.columns, odd.wrong) == (32, 64, 2)
