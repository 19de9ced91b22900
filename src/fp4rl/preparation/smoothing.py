"""Evening out a norm's channels, so that a large one does not drown the fifteen that share its block scale."""

import torch
from torch import Tensor

from fp4rl.models import Decoder
from fp4rl.models.network.layers import ExpertMLP, Layer

_MOST_FACTOR = 16.0


def _factors(moments: Tensor, weight: Tensor) -> Tensor:
    """They give a channel the same root mean square in the input and in the weight, after SmoothQuant."""
    inputs, columns = (t.reshape(-1, t.shape[-1]).mean(0) for t in (moments, weight.square().mean(-2)))
    balance = (inputs / columns) ** 0.25
    return (balance / balance.nanmedian()).nan_to_num(1.0).clamp(1 / _MOST_FACTOR, _MOST_FACTOR)


@torch.no_grad()
def smooth(model: Decoder) -> None:
    """Divides each norm's gains by factors that its readers' weights take up. The masters compute what they did.

    The model must be calibrated, and needs a sync afterwards.
    """
    for layer in model.layers:
        assert isinstance(layer, Layer)
        router = [layer.mlp.gate] if isinstance(layer.mlp, ExpertMLP) else []
        for norm, projection, others in (
            (layer.input_layernorm, layer.self_attn.qkv_proj, []),
            (layer.post_attention_layernorm, layer.mlp.gate_up_proj, router),
        ):
            # Wider activations have little to gain, and the weights would pay for it.
            if projection.recipe.activation.format != "nvfp4":
                continue
            moments = projection.store.input_moments
            assert moments is not None
            factors = _factors(moments, projection.weight)
            norm.weight.div_(factors)
            for reader in (projection, *others):
                reader.weight.mul_(factors)
            projection.store.input_moments = moments / factors.square()
