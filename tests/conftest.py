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


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]
