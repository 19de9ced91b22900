"""Evening out a norm's channels, so that a large one does not drown the fifteen that share its block scale."""

import torch
from torch import Tensor

from fp4rl.models import Decoder
from fp4rl.nn import QuantizedLayer

_MOST_FACTOR = 16.0


def _factors(moments: Tensor, weight: Tensor) -> Tensor:
    """They give a channel the same root mean square in the input and in the weight, after SmoothQuant."""
    channels = weight.shape[-1]
    inputs = moments.reshape(-1, channels).mean(0)
    columns = weight.square().mean(-2).reshape(-1, channels).mean(0)
    balance = (inputs / columns) ** 0.25
    return (balance / balance.nanmedian()).nan_to_num(1.0).clamp(1 / _MOST_FACTOR, _MOST_FACTOR)


def _smooth_norm(gain: Tensor, readers: list[QuantizedLayer]) -> None:
    """The first reader, for which the norm quantizes, decides the factors."""
    first = readers[0]
    # Wider activations have little to gain, and the weights would pay for it.
    if first.recipe.activation.format != "nvfp4":
        return
    assert first.store.input_moments is not None
    factors = _factors(first.store.input_moments, first.weight)
    gain.div_(factors)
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
        for norm, readers in model.config.layers[index].norm_readers().items():
            gain = model.get_parameter(f"layers.{index}.{norm}.weight")
            _smooth_norm(gain, [linears[f"layers.{index}.{reader}"] for reader in readers])
