"""An FP8 cache keeps four significant bits of each key, so a channel's large bias drowns what varies in it."""

import warnings

import torch
from torch import Tensor

from fp4rl.models.network.attention import Attention
from fp4rl.models.network.decoder import Decoder

LARGE_KEY_BIAS = 16.0
"""From here on E4M3's steps are 2 or more, which is twice the spread of a key of unit variance."""


def _largest_key_bias(mixer: Attention) -> Tensor:
    spec = mixer.spec
    keys = mixer.qkv_proj.bias.detach().narrow(
        0, spec.query_heads * spec.head_dim, spec.kv_heads * spec.head_dim
    )
    return keys.abs().max()


def warn_of_key_bias(model: Decoder) -> None:
    biased = [mixer for mixer in model.attentions() if mixer.spec.qkv_bias]
    if model.recipe.kv_cache == "bf16" or not biased:
        return
    largest, worst = torch.stack([_largest_key_bias(mixer) for mixer in biased]).max(0)
    if not largest.is_meta and largest >= LARGE_KEY_BIAS:
        warnings.warn(
            f"the keys of layer {biased[int(worst)].index} have a bias of {float(largest):.0f}, which an "
            f"{model.recipe.kv_cache.upper()} cache rounds so coarsely that the model may answer far worse, even at a "
            "gap of 0. Use --kv-cache bf16",
            stacklevel=1,
        )
