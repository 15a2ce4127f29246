"""Inductor removes a copy between inputs, so the write-back reads a source that was updated."""

import sys

import torch


def program(x, saved):
    part = x[1:3]
    saved.copy_(part)
    x.add_(100)


def saved_by(function):
    saved = torch.zeros(2)
    function(torch.arange(4.0), saved)
    return saved


expected, actual = saved_by(program), saved_by(torch.compile(program))
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected, actual))
