import copy
import threading

import pytest
import torch
from torch._inductor import codecache, compile_fx, config, pattern_matcher
from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad
from torch.fx.passes.graph_transform_observer import GraphTransformObserver
from torch.fx.passes.infra.pass_base import PassResult
from torch.fx.passes.infra.pass_manager import PassManager

import vkpass
from tests.cases import load_cases
from tests.integrations.compiling import (
    aten,
    commute,
    named,
    no_code_generation,
    sin_to_cos,
    step_named,
    swap,
    wave,
    waves,
)
from vkpass.capture import recording
from vkpass.integrations.watching import compilation, judging

CASES = load_cases("inductor")
POST = "post_grad_custom_post_pass"


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def watched(function, args, settings=None, *, backward=False, compile=None, **options):
    with no_code_generation(), config.patch(settings or {}), vkpass.watch(**options) as watcher:
        result = torch.compile(function, **compile or {})(*args)
        if backward:
            result.sum().backward()
    return watcher.report


def miscompiles(case):
    """Other releases of torch have other faults."""
    function, args = case.build()
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with torch.no_grad():
        expected, actual = function(*ours), torch.compile(function)(*theirs)
    return actual is theirs[0] or not torch.allclose(expected, actual, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_a_miscompile_of_inductors_is_blamed_on_its_pass(name):
    case = CASES[name]
    faulty = miscompiles(case)
    function, args = case.build()
    with vkpass.watch() as watcher, torch.no_grad():
        torch.compile(function, fullgraph=True)(*args)
    if not faulty:
        assert not named(watcher.report, "refuted")
        return
    guilty = next(step for step in watcher.report.steps if step.verdict == "refuted")
    assert case.GUILTY in guilty.name
    assert any("also shows in the compiled result" in note for note in guilty.notes)
    if name == "attention_key_permuted":
        assert "_sfdp_pattern_" in guilty.name
    if name == "cloned_slice_loses_offset":
        assert any(note.startswith("remove_noop_ops may have set") for note in guilty.notes)
        trap = next(step for step in watcher.report.steps if step.name == "remove_noop_ops")
        assert trap.verdict.clean and guilty.name in trap.notes[-1]


@pytest.mark.parametrize("hook", ["joint_custom_pre_pass", "post_grad_custom_pre_pass", POST])
def test_a_users_hook_is_judged_under_its_own_name(hook):
    report = watched(wave, waves(), {hook: sin_to_cos})
    assert named(report, "refuted") == [f"{hook}: sin_to_cos"]
    assert step_named(watched(wave, waves(), {hook: commute}), "commute").verdict.clean


def test_a_pre_grad_hook_is_judged_with_its_gradients():
    def detach(graph):
        (node,) = graph.find_nodes(op="call_method", target="clone")
        node.target = "detach"

    def program(x, y):
        return x.clone() * y

    settings = {"pre_grad_custom_pass": detach}
    assert watched(program, waves(), settings).ok
    step = step_named(watched(program, waves(grad=True), settings), "detach")
    assert (step.graph, step.findings[0].kind) == ("pre_grad", "gradient")


def test_a_backward_graph_is_judged_on_its_real_tangents():
    report = watched(
        wave, waves(grad=True), {POST: swap(aten.cos.default, aten.sin.default)}, backward=True
    )
    (step,) = [step for step in report.steps if step.verdict == "refuted"]
    assert (step.graph, step.findings[0].kind) == ("backward", "gradient")
    assert step.findings[0].counterexample.inputs[-1].eq(1).all()
    assert step_named(report, "partitioner").verdict.clean


def test_a_faulty_partitioner_is_refuted(monkeypatch):
    partition = compile_fx.min_cut_rematerialization_partition

    def faulty(*args, **kwargs):
        forward, backward = partition(*args, **kwargs)
        swap(aten.cos.default, aten.sin.default)(backward.graph)
        return forward, backward

    monkeypatch.setattr(compile_fx, "min_cut_rematerialization_partition", faulty)
    assert named(watched(wave, waves(grad=True)), "refuted") == ["partitioner"]


def test_a_change_outside_every_known_pass_is_judged_too(monkeypatch):
    monkeypatch.setattr(post_grad, "FakeTensorUpdater", planted(post_grad.FakeTensorUpdater))
    (name,) = named(watched(wave, waves()), "refuted")
    assert name.startswith("post_grad_passes (before ")


def planted(updater):
    def make(subject):
        sin_to_cos(getattr(subject, "graph", subject))
        return updater(subject)

    return make


def test_a_fault_that_only_the_real_inputs_reach_is_found():
    def program(x, y):
        return torch.where(x > 1e9, y.sin(), y)

    x, y = waves()
    x[1, 1] = 2e9
    step = step_named(watched(program, (x, y), {POST: sin_to_cos}), "sin_to_cos")
    assert step.verdict == "refuted"
    assert step.findings[0].counterexample.trial == "given inputs"


def test_the_inputs_are_judged_as_they_were_before_the_call():
    def program(x):
        x.sin_()

    x = waves()[0]
    original = x.clone()
    step = step_named(watched(program, (x,), {POST: sin_to_cos}), "sin_to_cos")
    assert torch.equal(step.findings[0].counterexample.inputs[0], original)


def test_results_and_the_random_stream_are_those_of_an_unwatched_compile(device):
    def program(x):
        x.add_(1)
        return torch.nn.functional.dropout(x, 0.5) + torch.randn_like(x)

    def run():
        torch.manual_seed(0)
        x, compiled = torch.ones(4, 8, device=device), torch.compile(program)
        return [compiled(x), compiled(x), x, torch.rand(3, device=device)]

    expected = run()
    with vkpass.watch() as watcher:
        actual = run()
    assert all(map(torch.equal, expected, actual))
    # The second compile was a hit in Dynamo's cache and in Inductor's.
    assert step_named(watcher.report, "replace_random_passes").verdict in ("proved", "tested")
    assert watcher.report.ok, watcher.report


def test_inductors_own_stream_does_not_excuse_a_wrong_distribution(monkeypatch):
    replace = joint_graph.replace_random_passes

    def faulty(module):
        swap(aten.rand.default, aten.randn.default)(module.graph)
        return replace(module)

    monkeypatch.setattr(joint_graph, "replace_random_passes", faulty)
    report = watched(lambda x: x + torch.rand(4, 8), waves()[:1])
    assert "replace_random_passes" in named(report, "refuted")[0]


def test_a_users_pass_may_not_merge_two_draws():
    def merge(graph):
        first, second = [node for node in graph.nodes if "inductor_random" in str(node.target)]
        second.replace_all_uses_with(first)

    report = watched(lambda x: x * torch.rand(4, 8) - torch.rand(4, 8), waves()[:1], {POST: merge})
    assert named(report, "refuted") == [f"{POST}: merge"]


CALLS = []


@torch.library.custom_op("watch_test::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(None)
    return x + len(CALLS)


counted.register_fake(torch.empty_like)


def test_an_op_with_state_sees_only_the_users_calls_inside_the_block():
    CALLS.clear()
    compiled = torch.compile(lambda x, y: counted(x * y))
    with no_code_generation(), config.patch({POST: commute}), vkpass.watch() as watcher:
        compiled(*waves())
        compiled(*waves())
        assert len(CALLS) == 2
    assert step_named(watcher.report, "commute").verdict != "refuted"


def test_an_op_that_is_declared_stateful_never_runs_for_a_check():
    CALLS.clear()
    report = watched(lambda x, y: counted(wave(x, y)), waves(), {POST: commute}, stateful=[counted])
    assert len(CALLS) == 1
    assert step_named(report, "commute").verdict.clean


def transposing(graph):
    """The same values, in the other layout."""
    (result,) = graph.output_node().args[0]
    with graph.inserting_before(graph.output_node()):
        flipped = graph.call_function(aten.permute.default, (result, [1, 0]))
        options = {"memory_format": torch.contiguous_format}
        packed = graph.call_function(aten.clone.default, (flipped,), options)
        back = graph.call_function(aten.permute.default, (packed, [1, 0]))
    graph.output_node().replace_input_with(result, back)


def test_strides_count_only_if_the_compiled_result_keeps_them():
    with config.patch({POST: transposing}), vkpass.watch() as restored:
        assert torch.compile(wave)(*waves()).is_contiguous()
    step = step_named(restored.report, "transposing")
    assert step.verdict == "tested" and "the compiled result is as before" in step.notes[0]
    with config.patch(joint_custom_post_pass=transposing), vkpass.watch() as kept:
        assert not torch.compile(wave)(*waves()).is_contiguous()
    assert step_named(kept.report, "transposing").findings[0].kind == "strides"


def test_an_alias_that_a_later_pass_copies_again_is_no_refutation():
    def drop_copy(graph):
        (copy,) = graph.find_nodes(op="call_function", target=aten.clone.default)
        copy.replace_all_uses_with(copy.args[0])
        graph.erase_node(copy)

    def copy_again(graph):
        output = graph.output_node()
        with graph.inserting_before(output):
            source = output.args[0][0]
            output.replace_input_with(source, graph.call_function(aten.clone.default, (source,)))

    def run(settings):
        with config.patch(settings), vkpass.watch() as watcher:
            torch.compile(lambda x: x.clone())(waves()[0])
        return named(watcher.report, "refuted")

    assert run({"post_grad_custom_pre_pass": drop_copy, POST: copy_again}) == []
    assert run({POST: drop_copy}) == [f"{POST}: drop_copy"]


def test_an_output_that_autograd_rebuilds_may_alias_its_input():
    def program(x, picks):
        x[picks] = 1.0
        return x, x[1:], x.sum()

    assert watched(program, (waves()[0], torch.tensor([0, 2]))).ok


def test_a_lowering_pattern_is_judged_by_its_generated_code():
    def run(handler):
        matcher = pattern_matcher.PatternMatcherPass()
        pattern = pattern_matcher.CallFunction(aten.sin.default, pattern_matcher.Arg())
        pattern_matcher.register_lowering_pattern(pattern, pass_dict=matcher)(handler)
        with config.patch({POST: lambda graph: matcher.apply(graph)}), vkpass.watch() as watcher:
            torch.compile(wave)(*waves())
        return step_named(watcher.report, handler.__name__).verdict

    def lower_right(match, x):
        return torch._inductor.lowering.lowerings[aten.sin.default](x)

    def lower_wrong(match, x):
        return x

    assert (run(lower_right), run(lower_wrong)) == ("tested", "refuted")


def test_the_members_of_a_hidden_pass_manager_are_steps():
    def sound(module):
        commute(module.graph)
        return PassResult(module, True)

    def faulty(module):
        sin_to_cos(module.graph)
        return PassResult(module, True)

    manager = PassManager([sound, faulty])
    report = watched(wave, waves(), {POST: lambda graph: manager(graph.owning_module)})
    assert named(report, "refuted") == [f"{POST}: <lambda>: faulty"]
    assert step_named(report, "sound").verdict.clean
    assert manager.passes == [sound, faulty]


def test_a_branch_of_cond_is_a_graph_of_its_own():
    def program(x, y):
        return torch.cond(x.sum() > 1e9, wave, lambda a, b: a + b, (x, y))

    report = watched(program, waves(), {POST: sin_to_cos})
    refuted = [step.graph for step in report.steps if step.verdict == "refuted"]
    assert refuted == ["forward/true_graph_0"]


def test_a_guard_that_dynamo_checks_is_no_refutation():
    def for_four_rows(graph):
        if graph.output_node().args[0][0].meta["val"].shape[0] == 4:
            commute(graph)

    assert watched(wave, waves(), {POST: for_four_rows}, compile={"dynamic": True}).ok


def test_a_size_that_is_baked_in_without_a_guard_is_refuted():
    def bake(graph):
        (node,) = graph.find_nodes(op="call_function", target=aten.mul.Tensor)
        node.args = (node.args[0], 4)

    report = watched(lambda x: x * x.shape[0], waves()[:1], {POST: bake}, compile={"dynamic": True})
    assert named(report, "refuted") == [f"{POST}: bake"]


def test_freezing_is_judged_and_raises_no_alarm():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 1), torch.nn.BatchNorm2d(4)).eval()
    with torch.no_grad():
        settings = {"freezing": True, "cpp.weight_prepack": False}
        report = watched(model, [torch.randn(1, 2, 4, 4)], settings)
    assert report.ok, report
    assert any(step.graph == "frozen" and step.verdict == "tested" for step in report.steps)


def test_large_inputs_are_neither_copied_nor_left_unchecked(monkeypatch):
    model = torch.nn.Linear(1500, 1500, bias=False)
    x = torch.randn(2, 1500)
    with torch.no_grad():
        report = watched(lambda x: model(x).sin() * x, [x], {POST: sin_to_cos})
        assert named(report, "refuted") == [f"{POST}: sin_to_cos"]
        monkeypatch.setattr("vkpass.checks.judge.examine", None)
        assert watched(lambda x: model(x).sin() * x, [x], {POST: commute}).ok


def test_each_compile_numbers_its_graphs():
    def program(x, y):
        x = x.sin()
        torch._dynamo.graph_break()
        return x * y

    graphs = {step.graph for step in watched(program, waves()).steps}
    assert {"joint", "forward", "joint 2", "forward 2"} <= graphs


def test_passes_are_chosen_by_name():
    report = watched(wave, waves(), {POST: sin_to_cos}, passes=["remove_noop_ops"])
    assert {step.name for step in report.steps} == {"remove_noop_ops"} and report.ok
    assert watched(wave, waves(), passes="no_such_pass").verdict == "unknown"


def test_declarations_apply_and_are_shown():
    drop_abs = swap(aten.abs.default, aten.clone.default)
    settings, positive = {POST: drop_abs}, [waves()[0].abs()]
    assert not watched(lambda x: x.abs() + 1, positive, settings).ok
    report = watched(lambda x: x.abs() + 1, positive, settings, domains={"x": (0, 9)})
    assert report.ok and report.declarations == ["input 'x' lies in [0, 9]"]
    assert watched(wave, waves(), {POST: sin_to_cos}, waive=["value"]).ok


@pytest.mark.parametrize("options", [{"passes": [sin_to_cos]}, {"seed": -1}, {"donated": [0]}])
def test_bad_options_are_usage_errors(options):
    with pytest.raises(vkpass.UsageError):
        vkpass.watch(**options)


def test_a_graph_that_is_never_called_is_judged_on_made_up_inputs():
    module = torch.fx.symbolic_trace(lambda x, y: (wave(x, y),))
    with no_code_generation(), vkpass.watch() as watcher:
        compile_fx.compile_fx(module, waves(), config_patches={POST: sin_to_cos})
    step = step_named(watcher.report, "sin_to_cos")
    assert step.verdict == "refuted" and "never called" in step.notes[-1]


def test_a_pass_that_raises_fails_the_compile_as_usual_and_is_crashed():
    def broken(graph):
        raise KeyError("planted")

    with config.patch({POST: broken}), vkpass.watch() as watcher:  # noqa: SIM117
        with pytest.raises(Exception, match="planted"):
            torch.compile(wave)(*waves())
    assert named(watcher.report, "crashed") == [f"{POST}: broken"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(recording, "snapshot"), (recording, "finish_edit"), (judging, "Judge")],
    ids=["snapshot", "finish_edit", "Judge"],
)
def test_a_fault_inside_vkpass_is_unknown_and_the_compile_goes_on(monkeypatch, owner, name):
    def fault(*args, **kwargs):
        raise RuntimeError("planted")

    monkeypatch.setattr(owner, name, fault)
    with no_code_generation(), config.patch({POST: commute}), vkpass.watch() as watcher:
        assert torch.allclose(torch.compile(wave)(*waves()), wave(*waves()))
    step = step_named(watcher.report, "commute")
    assert (step.verdict, step.findings[0].kind) == ("unknown", "internal-error")


def test_every_patch_is_undone_also_after_an_exception():
    owners = [compile_fx, pre_grad, joint_graph, post_grad, GraphTransformObserver, PassManager]
    owners += [codecache.GuardedCache, pattern_matcher.PatternMatcherPass]

    def callables():
        return [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners]

    watched(wave, waves())
    before, settings = callables(), config.get_config_copy()
    with pytest.raises(KeyError), no_code_generation(), vkpass.watch() as watcher:
        result = torch.compile(wave)(*waves(grad=True))
        raise KeyError
    assert (callables(), config.get_config_copy()) == (before, settings)
    steps = len(watcher.report.steps)
    with no_code_generation():
        result.sum().backward()
    assert len(watcher.report.steps) == steps
    assert "backward graphs that were not compiled" in watcher.report.notes[0]


def test_watches_nest_and_leave_verify_alone():
    with vkpass.watch() as outer:
        assert not vkpass.verify(wave, waves(), [sin_to_cos], stage="post_grad").ok
        assert not outer.report.steps
        inner = watched(wave, waves(), {POST: sin_to_cos})
    assert named(outer.report, "refuted") == named(inner, "refuted") != []


def test_a_compile_on_another_thread_is_watched():
    def work():
        with config.patch({POST: sin_to_cos}), no_code_generation():
            torch.compile(wave)(*waves())

    with vkpass.watch() as watcher:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert watcher.report.verdict == "refuted"


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_do_not_reach_the_checks(mode):
    with mode():
        report = watched(lambda x, y: wave(x, y) @ y.T, waves(), {POST: commute})
    assert report.ok and step_named(report, "commute").runs


@pytest.mark.gpu
def test_cuda_graphs_are_left_alone():
    model, x = torch.nn.Linear(8, 8).cuda(), waves()[0].cuda()
    compiled = torch.compile(lambda x: model(x).sin() * x, mode="reduce-overhead")
    with config.patch({POST: commute}), vkpass.watch() as watcher, torch.no_grad():
        results = [compiled(x).clone() for _ in range(3)]
    assert all(torch.allclose(result, model(x).sin() * x, atol=1e-5) for result in results)
    assert watcher.report.ok, watcher.report


def test_an_op_with_an_effect_runs_once(capfd):
    def program(x, y):
        aten._print("only once")
        return wave(x, y)

    assert watched(program, waves(), {POST: commute}).ok
    assert capfd.readouterr().out.count("only once") == 1


def test_a_watch_that_sees_no_compile_is_not_ok():
    assert watched(wave, waves(), compile={"backend": "eager"}).verdict == "unknown"


def test_a_wrong_gradient_in_the_joint_graph_is_confirmed_by_the_backward_code():
    hook = {"joint_custom_post_pass": swap(aten.cos.default, aten.sin.default)}
    with config.patch(hook), vkpass.watch() as watcher:
        result = torch.compile(wave)(*waves(grad=True))
        step = step_named(watcher.report, "swap_ops")
        assert step.verdict == "refuted" and "was not compiled" in step.notes[0]
        result.sum().backward()
    assert "also shows in the compiled result" in step.notes[0]


def test_a_fault_that_a_later_pass_undoes_does_not_show():
    undo = swap(aten.cos.default, aten.sin.default)
    hooks = {"post_grad_custom_pre_pass": sin_to_cos, POST: undo}
    with config.patch(hooks), vkpass.watch() as watcher:
        torch.compile(wave)(*waves())
    assert "does not show in the compiled" in step_named(watcher.report, "sin_to_cos").notes[0]


@pytest.mark.parametrize("name", ["name_of", "members_recorded"])
def test_a_fault_while_listening_neither_stops_the_compile_nor_hides_a_change(monkeypatch, name):
    monkeypatch.setattr(compilation, name, None)
    report = watched(wave, waves(), {POST: sin_to_cos})
    assert report.verdict == "refuted"
    assert report.findings[0].kind == "internal-error"


def test_an_optimizers_update_in_place_raises_no_alarm():
    def update(x, y):
        torch._foreach_add_([x, y], [x.sin(), y.cos()])
        return x * y

    with vkpass.watch() as watcher:
        torch.compile(update)(*waves())
    assert watcher.report.ok, watcher.report
    assert step_named(watcher.report, "reinplace").verdict in ("proved", "tested")
