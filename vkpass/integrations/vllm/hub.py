"""Doing without a model hub.

`ModelConfig()` reads the config of a default model, and vLLM's pass tests name a few more. They
use only the shape of a layer, so each of those names leads to a config in `configs/`.
"""

import atexit
import json
import os
import sys
import tempfile
from pathlib import Path

_CONFIGS = Path(__file__).with_name("configs")
DEFAULT_MODEL = _CONFIGS / "qwen3"
_FOLDERS = {
    "Qwen/Qwen3-0.6B": "qwen3",
    "RedHatAI/Meta-Llama-3.1-8B-FP8": "llama",
    "RedHatAI/Llama-3.2-1B-Instruct-FP8": "llama",
    "nvidia/Llama-3.1-8B-Instruct-NVFP4": "llama",
    "deepseek-ai/DeepSeek-V2-Lite": "deepseek",
    "deepseek-ai/DeepSeek-V3": "deepseek",
}


def go_offline() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    if constants := sys.modules.get("huggingface_hub.constants"):  # it reads the variable once
        vars(constants)["HF_HUB_OFFLINE"] = True
    if "VLLM_MODEL_REDIRECT_PATH" not in os.environ:
        with tempfile.NamedTemporaryFile("w", suffix=".json", delete=False) as file:
            json.dump({name: str(_CONFIGS / folder) for name, folder in _FOLDERS.items()}, file)
        atexit.register(_remove, Path(file.name), os.getpid())
        os.environ["VLLM_MODEL_REDIRECT_PATH"] = file.name


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        path.unlink(missing_ok=True)
