"""Checkpoints that hold FP8 layers beside NVFP4 ones."""

import torch

from fp4rl.export.mixed_layout import FP8_STATIC, W4A4, algorithms, write_mixed_layout
from fp4rl.models.files.parameters import split_parameters

FP8_BY_ROW = {"activation": "fp8", "weight": {"format": "fp8", "outer": "row"}}


def write_mixed(folder, model, form):
    """With one made-up maximum for every input that needs one."""
    static = [name for name, algorithm in algorithms(model, form).items() if algorithm in (W4A4, FP8_STATIC)]
    write_mixed_layout(folder, model, form, dict.fromkeys(static, torch.tensor([21.0])))


def decoded_weights(model):
    """Every matrix as the sampler holds it, in FP32, under the checkpoint's names."""
    decoded = {}
    for name, layer in model.quantized_layers():
        held = layer.quantized_weight()
        values = model.backend.expand(held).float()
        decoded[f"{name}.weight"] = values if held.scale is None else values * held.scale[..., None]
    return dict(split_parameters(model.config, decoded.items()))
