"""Evening out a norm's channels, so that a large one does not drown the fifteen that share its block scale."""

import torch
from torch import Tensor

from fp4rl.models import Decoder
from fp4rl.models.network.layers import RMSNorm
from fp4rl.nn import QuantizedLayer

_MOST_FACTOR = 16.0


def _factors(moments: Tensor, weight: Tensor) -> Tensor:
    """They give a channel the same root mean square in the input and in the weight, after SmoothQuant."""
    channels = weight.shape[-1]
    inputs = moments.reshape(-1, channels).mean(0)
    columns = weight.square().mean(-2).reshape(-1, channels).mean(0)
    balance = (inputs / columns) ** 0.25
    return (balance / balance.nanmedian()).nan_to_num(1.0).clamp(1 / _MOST_FACTOR, _MOST_FACTOR)


def _divide_gain(norm: RMSNorm, factors: Tensor) -> Tensor:
    """Returns the factors that it took."""
    if not norm.gain_offset:
        norm.weight.div_(factors)
        return factors
    # A weight near -1 loses much of its gain when it is rounded to BF16, so the factors follow the rounded one.
    before = norm.weight.bfloat16().float() + norm.gain_offset
    weight = (before / factors - norm.gain_offset).bfloat16().float()
    can_move = weight + norm.gain_offset != 0
    norm.weight.copy_(torch.where(can_move, weight, norm.weight))
    return torch.where(can_move, before / (weight + norm.gain_offset), 1)


def _smooth_norm(norm: RMSNorm, readers: list[QuantizedLayer]) -> None:
    """The first reader, for which the norm quantizes, decides the factors."""
    first = readers[0]
    # Wider activations have little to gain, and the weights would pay for it.
    if first.recipe.activation.format != "nvfp4":
        return
    assert first.store.input_moments is not None
    factors = _divide_gain(norm, _factors(first.store.input_moments, first.weight))
    for reader in readers:
        reader.weight.mul_(factors)
        if reader.store.input_moments is not None:
            reader.store.input_moments = reader.store.input_moments / factors.square()


@torch.no_grad()
def smooth(model: Decoder, layers: range) -> None:
    """Divides the gains of these layers' norms by factors that their readers' weights take up.

    The masters compute what they did. The model must be calibrated, and needs a sync afterwards.
    """
    linears = dict(model.quantized_layers())
    for index in layers:
        for name, readers in model.config.layers[index].norm_readers().items():
            norm = getattr(model.layers[index], name)
            _smooth_norm(norm, [linears[f"layers.{index}.{reader}"] for reader in readers])
