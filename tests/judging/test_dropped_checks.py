"""A check that no trial can fail may not be dropped in silence."""

import torch

from tests.rewriting import kinds, randn, rewritten


def checking(times):
    def model(x):
        for _ in range(times):
            torch._assert_async((x.sum(-1).square() != 12345.0).all(), "a bad row")
        return x * 2 if times == 2 else x + x

    return model


def test_a_dropped_check_is_not_ok():
    report = rewritten(checking(2), checking(0), (randn(8, 6),))
    assert (report.verdict, kinds(report)) == ("unknown", ["exception"])


def test_equal_checks_may_merge():
    rewritten(checking(2), checking(1), (randn(8, 6),)).assert_ok()
