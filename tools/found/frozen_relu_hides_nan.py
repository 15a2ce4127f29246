"""With freezing, Inductor fuses a ReLU into a convolution, and the fused kernel drops NaN."""

import sys

import torch

model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.ReLU()).eval()


x = torch.full((1, 3, 3, 3), torch.nan)
with torch._inductor.config.patch(freezing=True), torch.no_grad():
    expected, actual = model(x).flatten(), torch.compile(model)(x).flatten()
print("expected", expected.tolist(), "\nactual  ", actual.tolist())
sys.exit(not torch.equal(expected.isnan(), actual.isnan()))
