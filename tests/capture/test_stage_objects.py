import pickle

import pytest

import vkpass
from tests.rewriting import aten, randn, retarget, verify
from vkpass.capture.stage import STAGES, stage_named

spoil = retarget(aten.sin.default, aten.cos.default)


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_has_its_name_and_can_be_sent_to_a_worker(name):
    stage = stage_named(name)
    assert stage.name == name and pickle.loads(pickle.dumps(stage)) == stage
    assert [other for other in STAGES if stage_named(other) == stage] == [name]


@pytest.mark.parametrize("name", ["postgrad", 0, ["aten"]])
def test_a_wrong_stage_is_refused_with_the_choices(name):
    with pytest.raises(vkpass.UsageError, match="post_grad"):
        verify(lambda x: x.sin(), (randn(4),), [spoil], stage=name)
