"""An FP8 cache keeps four significant bits of each key, so a channel's large bias drowns what varies in it."""

import warnings

import torch

from fp4rl.models.network.decoder import Decoder
from fp4rl.models.network.layers import Attention

LARGE_KEY_BIAS = 16.0
"""From here on E4M3's steps are 2 or more, which is twice the spread of a key of unit variance."""


def warn_of_key_bias(model: Decoder) -> None:
    config = model.config
    if model.recipe.kv_cache == "bf16" or not config.qkv_bias:
        return
    keys = slice(
        config.heads.query * config.head_dim, (config.heads.query + config.heads.kv) * config.head_dim
    )
    biases = [block.qkv_proj.bias for block in model.modules() if isinstance(block, Attention)]
    largest, layer = torch.stack([bias.detach()[keys].abs().max() for bias in biases]).max(0)
    if not largest.is_meta and largest >= LARGE_KEY_BIAS:
        warnings.warn(
            f"the keys of layer {int(layer)} have a bias of {float(largest):.0f}, which an "
            f"{model.recipe.kv_cache.upper()} cache rounds so coarsely that the model may answer far worse, even at a "
            "gap of 0. Use --kv-cache bf16",
            stacklevel=1,
        )
