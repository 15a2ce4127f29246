"""The fake-mode context and the table of torch's settings, which several callers share."""

import pickle

import pytest
import torch

from vkpass.compat.fakes import faking
from vkpass.compat.global_settings import read_settings, settings_kept
from vkpass.compat.spawning import apply_torch_settings, torch_settings
from vkpass.compat.tracing import fake_inputs


@pytest.mark.parametrize("add_guards", [False, True])
def test_faking_changes_the_shape_env_only_on_request(add_guards):
    mode, (x,) = fake_inputs([torch.ones(8)], [True])
    with faking(mode, add_guards=add_guards):
        assert x.shape[0] > 4
        x.nonzero()
    assert bool(mode.shape_env.guards) == add_guards
    assert bool(mode.shape_env.pending_fresh_unbacked_symbols) == add_guards


def test_a_spawned_worker_gets_every_setting_but_the_number_of_threads():
    original = read_settings()
    with settings_kept() as changed:
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("high")
        torch.backends.cuda.enable_flash_sdp(False)
        wanted = read_settings()
        torch.set_num_threads(torch.get_num_threads() + 1)
        sent = pickle.dumps(torch_settings())
    assert len(changed) >= 4 and read_settings() == original
    with settings_kept():
        apply_torch_settings(pickle.loads(sent))
        assert read_settings() == wanted
