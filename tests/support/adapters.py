import torch

from fp4rl.models import Decoder, LoRA, ModelConfig
from tests.support.models import ARCHITECTURES, CPU


def with_random_b(model, deviation=0.03):
    generator = torch.Generator().manual_seed(1)
    for adapter in model.adapters().values():
        adapter.b.detach().copy_(deviation * torch.randn(adapter.b.shape, generator=generator))
        adapter.sync()
    return model


def adapted_decoder(recipe, architecture, device=CPU, backend=None, lora=None, **changes):
    config = ModelConfig.from_dict(ARCHITECTURES[architecture] | changes)
    frozen = Decoder(config, recipe, device, backend).randomize(0, 0.1, trainable=False, storage="packed")
    return with_random_b(frozen.add_adapters(lora or LoRA(4)))


def adapter_gradient(model):
    flat = torch.cat([parameter.grad.flatten().cpu() for parameter in model.adapter_parameters().values()])
    model.zero_grad()
    return flat
