"""Render a graph as Python code, a table, DOT or JSON, and read that JSON back.

A saved graph is an `Outline`, which has only names, text and positions. Nothing in it is
imported or run, so the reader needs none of the graph's ops or kernels.
"""

import json
from collections.abc import Iterator

import torch
from tabulate import tabulate
from torch.fx import GraphModule

from vkpass.differ import Listing, Outline, outline
from vkpass.reporting.files import MIB, StrPath, errors_located_at, read_json
from vkpass.reporting.summary import one_line, printable, shorten
from vkpass.results import NodeView, UsageError
from vkpass.results.serial import check_format, from_plain, to_plain

GRAPH_FORMAT = "vkpass-graph"
GRAPH_VERSION = 1
SIZE_LIMIT = 64 * MIB

GRAPH_FORMATS = {"code": ".py", "table": ".txt", "dot": ".dot", "json": ".json"}
"""Each format, with the suffix of its files."""

LABEL_LENGTH = 80

# In a quoted label Graphviz expands backslash sequences and HTML entities, and nothing else.
_DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "<": "&lt;", ">": "&gt;"})
_DOT_FILLS = {"placeholder": "#e3effb", "get_attr": "#eeeeee", "output": "#e2f3e7"}
_DOT_WRITER_FILL = "#fdf0d5"


def render_graph(gm: GraphModule, format: str) -> str:
    """`gm` and its subgraphs in one of `GRAPH_FORMATS`."""
    if format not in _RENDERERS:
        raise UsageError(f"unknown graph format {format!r}; choose from {', '.join(_RENDERERS)}")
    return printable(_RENDERERS[format](gm)).rstrip() + "\n"


def load_graph(path: StrPath) -> Outline:
    """A graph that was saved as "json". `vkpass.diff` takes it in place of a live one."""
    document = read_json(path, SIZE_LIMIT)
    with errors_located_at(path):
        check_format(document, GRAPH_FORMAT, GRAPH_VERSION)
        graph = from_plain(Outline, document, "graph")
        graph.check()
    return graph


def _code(gm: GraphModule) -> str:
    text = gm.print_readable(print_output=False, include_stride=True, include_device=True)
    # torch names the class after the traced function, which may be "<lambda>".
    return "class GraphModule(torch.nn.Module):\n" + text.lstrip().partition("\n")[2]


def _table(gm: GraphModule) -> str:
    return "\n\n".join("\n".join(_table_lines(listing)) for listing in outline(gm).graphs)


def _table_lines(listing: Listing) -> Iterator[str]:
    if listing.name:
        yield f"subgraph {one_line(listing.name)}"
    views = _views(listing)
    rows = [("name", "op", "value", "source")]
    rows += [(v.name, v.op, v.value, (v.source or "").partition(": ")[0]) for v in views]
    cells = [[*(shorten(one_line(cell), LABEL_LENGTH) for cell in row), "|"] for row in rows]
    # Arguments can run to pages, so they follow the aligned columns instead of being one.
    aligned = tabulate(cells, tablefmt="plain", disable_numparse=True).splitlines()
    for line, arguments in zip(aligned, ["arguments", *map(_arguments, views)], strict=True):
        yield f"{line.removesuffix('|')}{one_line(arguments)}".rstrip()


def _arguments(view: NodeView) -> str:
    if view.op == "output":
        return view.text.removeprefix("return ")
    return view.text.removeprefix(f"{view.name} = {view.op}(").removesuffix(")")


def _dot(gm: GraphModule) -> str:
    lines = ["digraph {", '  node [shape=box, style="rounded,filled", fontname="monospace"];']
    for number, listing in enumerate(outline(gm).graphs):
        body = _dot_lines(number, listing)
        if number:
            lines += [f"  subgraph cluster_{number} {{", f"    label={_quoted(listing.name)};"]
            lines += [*(f"    {line}" for line in body), "  }"]
        else:
            lines += [f"  {line}" for line in body]
    return "\n".join([*lines, "}"])


def _dot_lines(number: int, listing: Listing) -> Iterator[str]:
    for at, (entry, view) in enumerate(zip(listing.entries, _views(listing), strict=True)):
        title = f"{view.name}: {view.value}" if view.value else view.name
        label = _quoted(title, view.op, _arguments(view))
        fill = _DOT_WRITER_FILL if entry.writes else _DOT_FILLS.get(entry.op, "white")
        yield f'n{number}_{at} [label={label}, fillcolor="{fill}"];'
        for operand in dict.fromkeys(entry.operands):
            style = " [style=bold, color=darkorange]" if operand in entry.writes else ""
            yield f"n{number}_{operand} -> n{number}_{at}{style};"


def _quoted(*lines: str) -> str:
    shown = (shorten(one_line(line), LABEL_LENGTH) for line in dict.fromkeys(lines) if line)
    return '"' + "\\n".join(line.translate(_DOT_ESCAPES) for line in shown) + '"'


def _json(gm: GraphModule) -> str:
    """One node to a line, so that two saved graphs also compare well as text."""
    graphs = ",\n".join(
        f'{{"name": {json.dumps(listing.name)}, "entries": [\n'
        + ",\n".join(f" {json.dumps(to_plain(entry))}" for entry in listing.entries)
        + "\n]}"
        for listing in outline(gm).graphs
    )
    header = {"format": GRAPH_FORMAT, "version": GRAPH_VERSION, "torch": torch.__version__}
    return f'{json.dumps(header).removesuffix("}")}, "graphs": [\n{graphs}\n]}}'


def _views(listing: Listing) -> list[NodeView]:
    return [listing.view(position) for position in range(len(listing.entries))]


_RENDERERS = {"code": _code, "table": _table, "dot": _dot, "json": _json}
