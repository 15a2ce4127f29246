"""In the user's own group, real or fake, a check sends nothing and points to `verify_ranks`."""

import json

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.ranks import in_a_group

POINTS = ["unknown", True]
ALONE = {
    f"verify {name} {stage}": expected
    for name, expected in [
        ("collective", POINTS),
        ("sound", ["tested", False]),
        ("faulty", POINTS),  # The other ranks might cancel the difference.
    ]
    for stage in ("aten", "post_grad")
} | {"between graphs": POINTS, "fuzz": POINTS, "verify_ranks": ["refuted", False]}


def test_in_a_fake_group():
    dist.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
    try:
        assert in_a_group.alone() == ALONE
        assert (dist.get_rank(), dist.get_world_size()) == (1, 4)
    finally:
        dist.destroy_process_group()


def test_real_ranks_stay_in_step(launch):
    found = json.loads((launch("tests.ranks.in_a_group", 2) / "0.json").read_text())
    assert found == ALONE | {"watch": POINTS, "TestBackend": POINTS, "last": 3}
