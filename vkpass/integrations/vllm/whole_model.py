"""`verify_vllm`: vLLM's own pass manager and `split_graph`, on one of its own models."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from vkpass.capture.calling import NamedPass, name_of, on_module, resolve_passes
from vkpass.capture.recording import RETURN_IGNORED
from vkpass.capture.stage import stage_named
from vkpass.differ import Count
from vkpass.integrations.specs import users_code
from vkpass.integrations.vllm.building import build, read_config, reductions
from vkpass.integrations.vllm.context import listed, vllm_context
from vkpass.integrations.vllm.framework import compile_ranges, in_range
from vkpass.judging.passes import judge_passes, passes_that_must_fire
from vkpass.numeric.settings import Contract
from vkpass.options import Options
from vkpass.results import Report, UsageError, new_findings
from vkpass.results.progress import announce
from vkpass.values.seeds import random_state_kept

_PASS_OF_FUSION = {
    "eliminate_noops": "NoOpEliminationPass",
    "enable_qk_norm_rope_fusion": "QKNormRoPEFusionPass",
    "fuse_act_quant": "ActivationQuantFusionPass",
    "fuse_allreduce_rms": "AllReduceFusionPass",
    "fuse_attn_quant": "AttnQuantFusionPass",
    "fuse_norm_quant": "RMSNormQuantFusionPass",
    "fuse_rope_kvcache": "RopeKVCacheFusionPass",
    "fuse_rope_kvcache_cat_mla": "MLARoPEKVCacheCatFusionPass",
}
_WITH_MLA = {**_PASS_OF_FUSION, "fuse_attn_quant": "MLAAttnQuantFusionPass"}


def verify_vllm(
    config: str | os.PathLike[str],
    passes: Any = (),
    *,
    fusions: Iterable[str] = (),
    weights: bool = True,
    settings: Mapping[str, Any] | None = None,
    expect: Iterable[Count] = (),
    allow_unchanged: bool | Iterable[str] = False,
    **keywords: Any,
) -> Report:
    """Build vLLM's model for a Hugging Face config, and judge each pass that vLLM runs on it.

    With `weights` the model is made small, and without them it keeps its size. Each of `fusions`
    is switched on and has to fire, and so has each of `passes`, which join the pass manager.
    `settings` go to `vllm_context`, and the other keywords are those of `verify`.
    """
    options, fusions = Options.checked(**keywords, backward=False), listed(fusions)
    if unknown := [name for name in fusions if name not in _PASS_OF_FUSION]:
        raise UsageError(f"unknown fusion {unknown[0]!r}; there are {', '.join(_PASS_OF_FUSION)}")
    given = read_config(Path(config))
    changes = reductions(given) if weights else {}
    with tempfile.TemporaryDirectory() as folder, random_state_kept():
        Path(folder, "config.json").write_text(json.dumps({**given, **changes}))
        announce("building vLLM's model")
        with vllm_context(folder, fusions=fusions, **(settings or {})) as made:
            members = resolve_passes(passes)
            must_fire = passes_that_must_fire(members, allow_unchanged)
            report = _judge(made, members, weights, options, expect)
    by_fusion = _WITH_MLA if made.model_config.use_mla else _PASS_OF_FUSION
    if allow_unchanged is not True:
        must_fire += [by_fusion[name] for name in fusions]
    report.must_fire += [f"PostGradPassManager: {name}" for name in must_fire]
    if sizes := [f"{key}={value}" for key, value in changes.items() if "token_id" not in key]:
        report.notes.append(f"the model was made small: {', '.join(sizes)}")
    return report


def _judge(
    config: Any,
    members: Sequence[NamedPass],
    weights: bool,
    options: Options,
    expect: Iterable[Count],
) -> Report:
    from vllm.compilation import backends
    from vllm.compilation.passes.pass_manager import PostGradPassManager

    from vkpass.integrations.vllm.piecewise import Piecewise, splitting_ops

    with users_code("vLLM cannot build the model"):
        model, inputs = build(config, weights=weights, seed=options.seed)
    manager, ops = PostGradPassManager(), splitting_ops(config)
    manager.configure(config)
    manager.post_cleanup.removes_dead_code = True
    added = [member.function for member in members]
    if plain := [each for each in added if not hasattr(each, "is_applicable_for_range")]:
        raise UsageError(f"vLLM's pass manager takes an InductorPass, not {name_of(plain[0])}")
    manager.passes += added

    def split_graph(module: GraphModule) -> GraphModule:
        return backends.split_graph(module, ops)[0]

    before_autograd = replace(options, stage=stage_named("pre_grad"))
    split = judge_passes(model, inputs, on_module(split_graph), before_autograd)
    for step in split.steps:  # vLLM takes the module that it returns
        step.notes = [note for note in step.notes if note != RETURN_IGNORED]
    by_pieces = replace(options, stage=Piecewise(ops))
    # Only the outputs that `Piecewise` marks as internal may change their layout.
    contract = Contract(is_restored=lambda kind, label: False)
    judge = partial(judge_passes, model, inputs, manager, by_pieces, contract=contract)
    report = judge(expect=expect)  # in the first range, as any pass is
    for tokens in compile_ranges(config)[1:]:
        with in_range(tokens):
            more = judge()
        for step in more.steps:
            step.graph = f"{step.graph}, for {tokens.start} to {tokens.end} tokens"
        report.steps += more.steps
        report.findings += new_findings(more.findings, report.findings)
    report.check, report.name = "vllm", config.model_config.architectures[0]
    report.steps[:0] = split.steps
    report.findings += new_findings(split.findings, report.findings)
    return report
