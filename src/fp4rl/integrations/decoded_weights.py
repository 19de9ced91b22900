"""A converted model's weights as it computes with them, for a sampler that has no quantizer of its own."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fp4rl.nn import QuantizedLayer


@torch.no_grad()
def decoded_weights(
    model: torch.nn.Module, masters: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """`masters` are the model's parameters, under any names. Those that it quantizes come back decoded."""
    layers = {
        layer.parameter.data_ptr(): layer
        for layer in model.modules()
        if isinstance(layer, QuantizedLayer) and layer.recipe.weight.format != "bf16"
    }
    for name, master in masters:
        if (layer := layers.get(master.data_ptr())) is None:
            yield name, master
            continue
        decoded = layer.backend_on(master.device).dequantize(layer.quantized_weight())
        is_transposed = layer.weight.stride() != master.stride()
        yield name, (decoded.mT if is_transposed else decoded).to(master.dtype).contiguous()
