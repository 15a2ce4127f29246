import pytest
import torch
import torch.nn.functional as F

import vkpass
from tests.regions.region_models import WIDE, aten, replacing, rms_norm, stack
from vkpass.judging import methods
from vkpass.numeric.evidence import Evidence


def only_step(case, graph_pass, **options):
    (step,) = vkpass.verify(*case, [graph_pass], **options).steps
    return step


def by_regions(step):
    """True if regions and a proof of the rest, and no run of the whole graph, gave `tested`."""
    return step.verdict == "tested" and "the rest of the graph is proved" in step.notes[0]


def expanded_silu(call, x):
    return call(aten.mul.Tensor, x, call(aten.sigmoid.default, x))


def with_eps(eps, only=None):
    return replacing(aten.add.Tensor, lambda call, x, _: call(aten.add.Tensor, x, eps), only)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rewrite_of_every_layer_is_tested_once(dynamic):
    step = only_step(stack(F.silu), replacing(aten.silu.default, expanded_silu), dynamic=dynamic)
    assert step.verdict == "tested"
    assert step.notes[0].startswith("regions: 5 changed, 1 distinct")
    assert "the region at layers.0 and 4 like it: scale 40" in step.runs


@pytest.mark.parametrize("layer", [0, 2, 4])
def test_one_wrong_layer_is_refuted_and_named(layer):
    step = only_step(stack(rms_norm), with_eps(1e-6, only=layer))
    (finding,) = step.findings
    assert (step.verdict, finding.kind) == ("refuted", "value")
    assert finding.node.endswith(f" in layers.{layer}")
    assert "torch.rsqrt(" in finding.source
    assert not any(value.is_meta for value in finding.counterexample.inputs)


def test_a_pass_that_is_wrong_in_every_layer_is_refuted():
    assert only_step(stack(rms_norm), with_eps(1e-6)).verdict == "refuted"


def drop_abs():
    return replacing(aten.abs.default, lambda call, x: x)


@pytest.mark.parametrize("real", [False, True])
def test_a_rewrite_that_relies_on_its_producer_is_not_refuted(real):
    sizes = {"width": 32, "layers": 8, "device": "cpu"} if real else {}
    step = only_step(stack(lambda x: x.relu().abs() + 1, **sizes), drop_abs())
    assert step.verdict == "tested"
    assert real or by_regions(step)


def test_the_same_rewrite_without_that_producer_is_refuted():
    assert only_step(stack(lambda x: x.tanh().abs() + 1), drop_abs()).verdict == "refuted"


def test_a_producer_further_back_is_found_too():
    def body(x):
        return (((x.exp() + 1) * 2 + 3).sqrt() * 2).abs() + 1

    assert by_regions(only_step(stack(body), drop_abs()))


def test_a_difference_that_its_reader_masks_is_no_failure():
    unshift = replacing(aten.sub.Tensor, lambda call, x, _: x)
    assert by_regions(only_step(stack(lambda x: (x - 0.5).softmax(-1)), unshift))
    assert only_step(stack(lambda x: (x - 0.5).sigmoid()), unshift).verdict == "refuted"


def test_a_difference_in_what_is_sliced_off_is_no_failure():
    def body(x):
        return F.pad(x, (0, 8), value=1.0).sin()[:, :WIDE].cos()

    zeros = replacing(
        aten.constant_pad_nd.default, lambda call, x, pad, _: call(aten.constant_pad_nd, x, pad)
    )
    assert by_regions(only_step(stack(body), zeros))


@pytest.mark.parametrize("sizes", [{}, {"width": 32, "layers": 8, "device": "cpu"}], ids=str)
def test_a_scale_that_moves_across_a_product_is_not_refuted(sizes):
    def move_scale(graph):
        first, second = graph.find_nodes(op="call_function", target=aten.mul.Tensor)[1:3]
        first.update_arg(1, 1.0)
        second.update_arg(1, 4.0)

    step = only_step(stack(lambda x: x.clone() * 2.0, **sizes), move_scale)
    assert step.verdict == ("tested" if sizes else "unknown")


def test_regions_find_what_the_whole_models_rounding_hides(monkeypatch):
    def through_bfloat16(call, x):
        narrow = call(aten._to_copy.default, call(aten.rsqrt.default, x), dtype=torch.bfloat16)
        return call(aten._to_copy.default, narrow, dtype=torch.float32)

    def body(x):
        return rms_norm(x).tanh()

    case = stack(body, layers=40, width=64, tokens=16, device="cpu", dtype=torch.float16)
    lossy = replacing(aten.rsqrt.default, through_bfloat16, only=20)
    step = only_step(case, lossy)
    assert (step.verdict, step.findings[0].kind) == ("refuted", "precision")
    assert step.findings[0].node.endswith("in layers.20")
    monkeypatch.setattr(methods, "check_regions", lambda *args, **options: Evidence())
    assert only_step(case, lossy).verdict == "tested"


def test_a_failure_that_a_later_layer_discards_does_not_refute():
    model, args = stack(rms_norm, layers=6, width=32, device="cpu")
    model.layers[-1].body = lambda x: torch.where(torch.zeros_like(x, dtype=torch.bool), x, 1.0)
    assert only_step((model, args), with_eps(1e-3, only=2)).verdict == "tested"


def test_a_region_that_writes_a_dead_input_is_tested():
    def in_place(call, x):
        return call(aten.mul_.Tensor, x, call(aten.sigmoid.default, x))

    rewrite = replacing(aten.silu.default, in_place)
    assert by_regions(only_step(stack(F.silu), rewrite))
    assert only_step(stack(lambda x: F.silu(x).sin() + x), rewrite).verdict == "refuted"


def test_a_write_to_the_callers_tensor_is_refuted():
    model, args = stack(torch.relu)

    def in_place(call, x):
        return call(aten.mul_.Tensor, x, call(aten.sigmoid.default, x))

    case = torch.nn.Sequential(torch.nn.SiLU(), model), args
    step = only_step(case, replacing(aten.silu.default, in_place))
    assert (step.verdict, step.findings[0].kind) == ("refuted", "mutation")


def test_an_output_that_becomes_a_view_is_refuted_only_if_that_shows():
    def body(x):
        scaled = x * 1.0
        scaled.add_(1)
        return scaled.sin() + x

    identity = replacing(aten.mul.Tensor, lambda call, x, _: x)
    assert only_step(stack(body), identity).verdict == "refuted"
    assert only_step(stack(lambda x: (x * 1.0).sin() + x), identity).verdict.clean


def test_an_output_that_stops_viewing_a_written_input_is_refuted():
    model, args = stack(torch.relu)

    class Updating(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x.add_(1)), x.select(0, 1)

    def of_a_copy(call, x, dim, index):
        return call(aten.select.int, call(aten.clone.default, x), dim, index)

    step = only_step((Updating(), args), replacing(aten.select.int, of_a_copy))
    assert (step.verdict, step.findings[0].kind) == ("refuted", "aliasing")


def test_inputs_that_share_memory_still_do_in_the_region():
    def body(x):
        x[:, 1:].sub_(x[:, :-1].sin())
        return x

    def in_two_steps(call, target, source):
        call(aten.sub_.Tensor, target, call(aten.sin.default, source.args[0]), alpha=0.5)
        return call(aten.sub_.Tensor, target, call(aten.sin.default, source.args[0]), alpha=0.5)

    assert only_step(stack(body), replacing(aten.sub_.Tensor, in_two_steps)).verdict == "refuted"


def transposed_silu(call, x):
    flipped = call(
        aten.clone.default, call(aten.t.default, x), memory_format=torch.contiguous_format
    )
    return call(aten.t.default, expanded_silu(call, flipped))


def test_a_changed_layout_is_followed_until_it_is_gone_or_returned():
    rewrite = replacing(aten.silu.default, transposed_silu, only=-1)
    assert by_regions(only_step(stack(lambda x: F.silu(x).cumsum(-1)), rewrite))
    step = only_step(stack(lambda x: F.silu(x).sin()), rewrite)
    assert (step.verdict, step.findings[0].kind) == ("refuted", "strides")


def test_a_change_outside_every_region_is_not_passed():
    def body(x):
        early = x.sin()
        x.mul_(2)
        return F.silu(x) + early

    def rewrite_and_move_a_read(graph):
        replacing(aten.silu.default, expanded_silu)(graph)
        read = graph.find_nodes(op="call_function", target=aten.sin.default)[2]
        read.next.append(read)

    assert not only_step(stack(body), rewrite_and_move_a_read).verdict.clean


def test_indices_are_valid_and_not_all_alike():
    def body(x):
        return x[:, x[0].argsort()]

    def select(flip):
        def make(call, x, indices):
            index = call(aten.flip.default, indices[1], [0]) if flip else indices[1]
            return call(aten.index_select.default, x, 1, index)

        return replacing(aten.index.Tensor, make)

    assert by_regions(only_step(stack(body), select(flip=False)))
    assert only_step(stack(body), select(flip=True)).verdict == "refuted"


def test_a_size_that_is_baked_into_a_region_is_refuted():
    def bake(call, x, size):
        return call(aten.mul.Tensor, x, 0.25)

    case = stack(lambda x: x / x.shape[0])
    assert by_regions(only_step(case, replacing(aten.div.Tensor, bake)))
    assert only_step(case, replacing(aten.div.Tensor, bake), dynamic=True).verdict == "refuted"


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_the_token_count_shrinks(dynamic):
    case = stack(lambda x: rms_norm(x.view(2, -1, WIDE)).view(-1, WIDE), tokens=65536)
    step = only_step(case, with_eps(1e-6, only=1), dynamic=dynamic)
    assert step.verdict == "refuted"
    (rows, width), *_ = (v.shape for v in step.findings[0].counterexample.inputs if v.dim() == 2)
    assert (rows <= 32, width) == (True, WIDE)
    assert any("tokens in the place of" in note for note in step.notes)


def test_a_sum_over_the_tokens_is_not_shrunk():
    def by_sum(call, x, dims, keep):
        return call(aten.div.Tensor, call(aten.sum.dim_IntList, x, dims, keep), 1024)

    case = stack(lambda x: x - x.mean(0, keepdim=True), tokens=1024)
    step = only_step(case, replacing(aten.mean.dim, by_sum))
    assert by_regions(step)
    assert not any("tokens in the place of" in note for note in step.notes)


def test_a_region_with_a_huge_weight_is_unknown():
    def as_addmm(call, x, weight):
        return call(aten.addmm.default, call(aten.new_zeros.default, x, [1]), x, weight)

    step = only_step(stack(torch.relu, width=16384), replacing(aten.mm.default, as_addmm))
    assert step.verdict == "unknown"
    assert "elements at once" in step.findings[0].message


def test_the_random_stream_is_kept_across_regions():
    def body(x):
        return x + torch.rand_like(x) * 2

    def twice(call, x, _):
        return call(aten.add.Tensor, x, x)

    def two_draws(call, x, _):
        return call(aten.add.Tensor, x, call(aten.rand_like.default, x))

    assert by_regions(only_step(stack(body), replacing(aten.mul.Tensor, twice)))
    assert only_step(stack(body), replacing(aten.mul.Tensor, two_draws)).verdict == "refuted"


_LIBRARY = torch.library.Library("regions_test", "FRAGMENT")
_LIBRARY.define("gpu_silu(Tensor x) -> Tensor")
_LIBRARY.impl("gpu_silu", F.silu, "CUDA")
torch.library.register_fake("regions_test::gpu_silu", torch.empty_like, lib=_LIBRARY)
GPU_SILU = torch.ops.regions_test.gpu_silu.default


def test_a_gpu_only_op_is_tested_through_its_reference():
    fuse = replacing(aten.silu.default, lambda call, x: call(GPU_SILU, x))
    step = only_step(stack(F.silu), fuse)
    assert step.verdict == "unknown"
    assert "regions_test.gpu_silu" in step.findings[0].message

    step = only_step(stack(F.silu), fuse, references={GPU_SILU: F.silu})
    assert by_regions(step)
    assert any("gpu_silu" in note and "reference" in note for note in step.notes)
    assert only_step(stack(F.silu), fuse, references={GPU_SILU: F.gelu}).verdict == "refuted"


def test_a_gpu_only_op_outside_the_regions_needs_no_reference():
    case = stack(lambda x: F.silu(GPU_SILU(x)))
    assert by_regions(only_step(case, replacing(aten.silu.default, expanded_silu)))


def test_a_declared_domain_holds_for_a_regions_input():
    model, args = stack(torch.relu)

    class Positive(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x.abs() + 1)

    assert by_regions(only_step((Positive(), args), drop_abs(), domains={"x": (0, 9)}))
    assert only_step((Positive(), args), drop_abs()).verdict == "refuted"


def test_a_small_graph_that_cannot_be_cut_runs_whole():
    def body(x):
        return F.silu(x.clone().unsqueeze_(0))[0]

    step = only_step(stack(body, width=16), replacing(aten.silu.default, expanded_silu))
    assert step.verdict == "tested"
    assert step.notes == ["the whole graph is small, and ran on drawn weights"]
    step = only_step(stack(body), replacing(aten.silu.default, expanded_silu))
    assert step.verdict == "unknown"
    assert "changes the shape of a tensor in place" in step.findings[0].message


def test_gradients_are_compared_before_autograd():
    def detach(graph):
        for node in graph.find_nodes(op="call_method", target="clone"):
            node.target = "detach"

    model, args = stack(lambda x: x.clone().sin() + x)
    case = model.requires_grad_(True), args
    report = vkpass.verify(*case, [detach], stage="pre_grad", backward=True)
    assert (report.verdict, report.steps[0].findings[0].kind) == ("refuted", "gradient")


def test_the_random_state_is_left_alone():
    case, state = stack(rms_norm), torch.get_rng_state()
    only_step(case, with_eps(1e-6, only=1))
    assert torch.equal(state, torch.get_rng_state())
