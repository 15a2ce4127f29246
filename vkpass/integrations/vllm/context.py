"""`vllm_context`: the state in which a vLLM worker builds, compiles and runs a model."""

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any

import torch

from vkpass.integrations.specs import suggestion
from vkpass.integrations.vllm.hub import DEFAULT_MODEL
from vkpass.integrations.vllm.on_cpu import vllm_on_cpu
from vkpass.results import UsageError, brief

_DEFAULTS = {"skip_tokenizer_init": True, "load_format": "dummy"}


@contextmanager
def vllm_context(
    model: str | os.PathLike[str] | None = None,
    *,
    fusions: Iterable[str] = (),
    custom_ops: Iterable[str] | None = None,
    capability: int | tuple[int, int] | None = None,
    **engine_arguments: Any,
) -> Iterator[Any]:
    """Inside the block, vLLM's layers and passes can be built and run. Yields the `VllmConfig`.

    `model` is a folder with a Hugging Face config. `fusions` are flags of vLLM's `PassConfig` to
    switch on, and the other keywords are those of `vllm.LLM`. It calls `vllm_on_cpu` first.
    """
    vllm_on_cpu(capability)
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.ir import enable_torch_wrap
    from vllm.utils.torch_utils import set_default_torch_dtype

    from vkpass.integrations.vllm import groups

    named = {"model": os.fspath(model or DEFAULT_MODEL)}
    config = _config({**_DEFAULTS, **named, **engine_arguments}, listed(fusions), custom_ops)
    with ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(config.kernel_config.ir_op_priority.set_priority())
        stack.enter_context(enable_torch_wrap(config.compilation_config.ir_enable_torch_wrap))
        stack.enter_context(set_default_torch_dtype(config.model_config.dtype))
        stack.enter_context(groups.one_rank())
        stack.enter_context(groups.workspace())
        stack.enter_context(set_forward_context(None, config))
        stack.enter_context(torch.no_grad())
        if config.device_config.device.type != "cpu":
            stack.enter_context(config.device_config.device)
        yield config


def listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _config(arguments: dict[str, Any], fusions: list[str], custom_ops: Any) -> Any:
    from vllm.config import PassConfig
    from vllm.engine.arg_utils import EngineArgs

    _check_names(arguments, inspect.signature(EngineArgs).parameters, "argument of vLLM")
    _check_names(
        fusions, [f.name for f in fields(PassConfig) if f.type in (bool, "bool")], "fusion"
    )
    compilation = arguments.pop("compilation_config", {})
    if not isinstance(compilation, Mapping):
        raise UsageError(f"compilation_config should be a dict, not {compilation!r:.60}")
    flags = {**compilation.get("pass_config", {}), **dict.fromkeys(fusions, True)}
    compilation = {**compilation, "pass_config": flags}
    if custom_ops is not None:
        compilation["custom_ops"] = listed(custom_ops)
    try:
        return EngineArgs(**arguments, compilation_config=compilation).create_engine_config()
    except Exception as error:
        raise UsageError(f"vLLM refuses this configuration: {brief(error)}") from error


def _check_names(names: Iterable[str], known: Iterable[str], what: str) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"unknown {what} {name!r}{suggestion(name, known, 'there are')}")
