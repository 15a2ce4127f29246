"""Reports built as plain data, with every field in use."""

from vkpass.results import (
    Counterexample,
    Diff,
    Expectation,
    Finding,
    Hunk,
    Kind,
    NodeView,
    Report,
    Step,
    Verdict,
)

VERSIONS = {"python": "3.11.7", "vkpass": "0.1.0", "torch": "2.13.0"}

HOSTILE = [
    "<script>",
    "a|b",
    "</script><img src=x onerror=document.title='broken'>",
    '" onmouseover="x',
    "]]> <!-- &amp; -->",
    "[bold red]x[/] :smile:",
    "**a** _b_ `c` ~~d~~ [e](f) ![g](h) $i$ \\| http://j.example",
    "{{ 7 * 7 }} {% raw %}",
    "größe-归一化",
]


def node(name, op, *inputs, extra="", value="bf16[8, 64]"):
    text = f"{name} = {op}({', '.join(inputs)}{extra})"
    return NodeView(name, op, text, list(inputs), value, "model.py:12: return self.norm(x + h)")


def fusion():
    before = [
        node("add", "aten.add", "x", "residual"),
        node("pow_1", "aten.pow", "add", extra=", 2"),
        node("mean", "aten.mean", "pow_1", extra=", [-1], True", value="f32[8, 1]"),
        node("add_1", "aten.add", "mean", extra=", 1e-06", value="f32[8, 1]"),
        node("rsqrt", "aten.rsqrt", "add_1", value="f32[8, 1]"),
        node("mul", "aten.mul", "add", "rsqrt"),
        node("mul_1", "aten.mul", "mul", "weight"),
    ]
    after = [
        node("add", "aten.add", "x", "residual", extra=", alpha=2"),
        node("empty", "aten.empty_like", "add"),
        node("norm", "engine.rms_norm", "empty", "add", "weight", extra=", 1e-05"),
    ]
    return Diff(
        {"aten.add": 4, "aten.mean": 2, "aten.mm": 2, "aten.mul": 4},
        {"aten.add": 2, "aten.empty_like": 2, "aten.mm": 2, "engine.rms_norm": 2},
        [Hunk(before, after, 2, ["layers.0.norm", "layers.1.norm"])],
        copies_before=1,
        copies_after=2,
    )


def refutation():
    example = Counterexample(
        "scale 0.001",
        seed=3,
        described=["x: bf16[8, 64]", "weight: bf16[64]"],
        where="output 0",
        index=[2, 7],
        expected="0.707",
        actual="0.301",
        error_map=[[0.0, 0.0, 0.0, 0.001], [0.0, 1.0, 1.0, 0.5]],
        program="def forward(x):\n    return norm(x)",
        reproducer="test_fuse_norm.py",
    )
    return Finding(
        Kind.VALUE,
        "output 0 differs",
        node="norm",
        source="model.py:12: return self.norm(x + h)",
        reproduce="vkpass verify model.py:build --seed 3",
        counterexample=example,
        detail="the error is 470 times that of the graph before",
    )


def report(name, *steps, **fields):
    return Report("verify", name, list(steps), versions=dict(VERSIONS), **fields)


def refuted(name="norm-fusion"):
    stale = Finding(Kind.STALE_METADATA, "the shape of norm is stale", None)
    strides = Finding(Kind.STRIDES, "output 1 is transposed", None, waived="callers copy it")
    return report(
        name,
        Step("eliminate-noops", Verdict.UNCHANGED, graph="forward"),
        Step("cleanup", Verdict.PROVED, [], "forward", fusion(), assumptions=["no input overlaps"]),
        Step(
            "fuse-norm",
            Verdict.REFUTED,
            [refutation(), stale],
            "forward",
            fusion(),
            runs=["given inputs", "scale 0.001"],
            notes=["engine.rms_norm ran its reference"],
            device="cpu",
        ),
        findings=[strides],
        expectations=[Expectation("aten.mm present", True, "2")],
        must_fire=["fuse-norm"],
        declarations=["x is donated"],
        options={"stage": "post_grad"},
        figures={"programs": 1200},
        notes=["the graph was captured twice"],
        seed=3,
    )


def passing(name="silu-mul"):
    return report(name, Step("fuse", Verdict.TESTED, diff=fusion(), runs=["given inputs"]))


def one_of_each():
    """A case for each way to be ok, or not to be."""
    undecided = Finding(Kind.NOT_CHECKED, "the kernel uses inline assembly", Verdict.UNKNOWN)
    raised = Finding(Kind.PASS_RAISED, "KeyError: 'val'", Verdict.CRASHED, detail="Traceback …")
    return [
        passing(),
        refuted(),
        report("crash", Step("fuse", Verdict.CRASHED, [raised])),
        report("undecided", Step("fuse", Verdict.UNKNOWN, [undecided])),
        report("idle", Step("fuse", Verdict.UNCHANGED), must_fire=["fuse"]),
        report(
            "unmet",
            Step("fuse", Verdict.PROVED),
            expectations=[Expectation("aten.clone absent", False, "2")],
        ),
        report("gpu-only", skipped="needs a CUDA device"),
    ]


def known_failure():
    case = refuted("accepted")
    case.known_failure = "fixed upstream"
    return case


def regressed():
    case = known_failure()
    detail = "@@ norm\n- fused = engine.rms_norm(x)\n+ mul = aten.mul(x, r)"
    case.findings.append(Finding(Kind.REGRESSION, "fuse-norm fires less", None, detail=detail))
    return case


def saturated(text):
    """A report that has `text` in every place that users' text can reach."""
    view = NodeView(text, text, text, [f"{text}."], text, text)
    diff = Diff(
        {text: 1, f"{text}.": 1}, {text: 2, f"{text}.": 1}, [Hunk([view], [view], 2, [text])]
    )
    example = Counterexample(text, 0, [text], text, [0], text, text, [[1.0]], text, text)
    finding = Finding(Kind.VALUE, text, Verdict.REFUTED, text, text, text, example, text)
    waived = Finding(Kind.VALUE, text, None, waived=text)
    step = Step(text, Verdict.REFUTED, [finding], text, diff, [text], [text], [text], text)
    return Report(
        text,
        text,
        [step, Step(f"{text}.", Verdict.UNCHANGED, graph=text)],
        findings=[waived, Finding(Kind.REGRESSION, text, None, detail=f"+ {text!r}")],
        known_failure=text,
        expectations=[Expectation(text, False, text)],
        must_fire=[f"{text}."],
        declarations=[text],
        options={text: text},
        figures={text: 1},
        notes=[text],
        skipped=text,
        versions={text: text},
    )


def long_watch(steps=600):
    def step(at):
        graph = f"graph {at // 100} forward"
        if at == steps - 50:
            return Step("reinplace", Verdict.REFUTED, [refutation()], graph, fusion())
        if at % 17 == 0:
            return Step(f"post_grad.pattern_{at % 100}", Verdict.PROVED, [], graph, fusion())
        return Step(f"post_grad.pattern_{at % 100}", Verdict.UNCHANGED, graph=graph)

    return Report("watch", "train.py", [step(at) for at in range(steps)])


def one_huge_hunk(size=9000, blamed=7000):
    def side(op):
        return [
            node(
                f"n{at}",
                op if at % 3 else "aten.mm",
                f"n{at - 1}",
                f"n{max(at - 7, 0) // 7 * 7 - 1}",
            )
            for at in range(size)
        ]

    finding = refutation()
    finding.node = f"n{blamed}"
    hunk = Hunk(side("aten.add_"), side("aten.add"))
    diff = Diff({"aten.add_": size}, {"aten.add": size}, [hunk])
    return report("llama", Step("functionalize", Verdict.REFUTED, [finding], diff=diff))
