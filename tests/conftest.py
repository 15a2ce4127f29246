import pytest
import torch

pytest_plugins = ["pytester"]

# Tests run in several processes at once, and one thread keeps reductions repeatable.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    """A test's values must not depend on which tests its worker ran before."""
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_ignore_collect(collection_path, config):
    """vLLM needs another torch, so `make test-vllm` runs its tests in an environment of its own."""
    is_for_vllm = collection_path == config.rootpath / "tests" / "vllm"
    return True if is_for_vllm and not config.getoption("vkpass_vllm") else None


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]
