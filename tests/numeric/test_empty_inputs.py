"""A result that is made from no elements says nothing about a pass."""

import torch

from tests.rewriting import randn, rewritten


def test_a_sum_over_no_rows_is_unknown():
    report = rewritten(lambda x: x.sin().sum(0), lambda x: x.cos().sum(0), (torch.zeros(0, 4),))
    assert report.verdict == "unknown"


def test_an_empty_cache_beside_new_rows_is_no_gap():
    rewritten(
        lambda cache, x: torch.cat([cache, x]) * 2,
        lambda cache, x: torch.cat([cache, x + x]),
        (torch.zeros(0, 4), randn(2, 4)),
    ).assert_ok()
