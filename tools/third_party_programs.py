"""Small programs on which passes from torch, ExecuTorch and torchao fire."""

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx


class Calling(nn.Module):
    """`function(self, *inputs)`, with these layers and weights."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def of(function, *shape, **members):
    return Calling(function, **members).eval(), (torch.randn(shape),)


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8)), (torch.randn(256, 16),)


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


def conv_norm():
    return nn.Sequential(nn.Conv2d(3, 4, 3), norm(4), nn.ReLU()).eval(), (torch.randn(2, 3, 6, 6),)


def traced(model, args):
    return torch.fx.symbolic_trace(model), args


def aten(model, args):
    return make_fx(model, tracing_mode="fake", _allow_non_fake_inputs=True)(*args), args


def exported(model, args, **options):
    return torch.export.export(model, args, **options), args


def batched(model, args):
    return exported(model, args, dynamic_shapes=({0: torch.export.Dim("batch", max=512)},))


def unlifted(model, args):
    return torch.export.export(model, args).module(), args


def core(model, args):
    return torch.export.export(model, args).run_decompositions(), args


def edge(model, args, **options):
    from executorch.exir import EdgeCompileConfig, to_edge

    config = EdgeCompileConfig(_check_ir_validity=False, **options)
    program = torch.export.export(model, args)
    return to_edge(program, compile_config=config).exported_program(), args


def quantizer(**options):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, **options)
    return xnnpack.XNNPACKQuantizer().set_global(config)


def calibrated(model, args):
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

    prepared = prepare_pt2e(unlifted(model, args)[0], quantizer())
    prepared(*args)
    return prepared, args


def quantised(model, args, **options):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    return convert_pt2e(calibrated(model, args)[0], **options), args
