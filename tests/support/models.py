"""Small models, saved by transformers itself."""

import copy

import torch

from fp4rl.models import Decoder, ModelConfig
from fp4rl.models.initialization import train_tokenizer

_SMALL = {
    "vocab_size": 272,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "eos_token_id": 0,
    "bos_token_id": None,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_QWEN3 = _SMALL | {"model_type": "qwen3", "head_dim": 64}
_QWEN3_MOE = _QWEN3 | {
    "model_type": "qwen3_moe",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
RELEASED_ARCHITECTURES = {
    "llama": _SMALL | {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3-tied": _SMALL
    | {"model_type": "llama", "tie_word_embeddings": True, "rope_parameters": _LLAMA3_ROPE},
    "qwen2": _SMALL | {"model_type": "qwen2"},
    "qwen3": _QWEN3,
    "qwen3-moe": _QWEN3_MOE | {"norm_topk_prob": True},
    "qwen3-moe-mixed": _QWEN3_MOE | {"norm_topk_prob": False, "mlp_only_layers": [0]},
    "granite-moe": _SMALL
    | {"model_type": "granitemoe", "intermediate_size": 32, "num_local_experts": 6, "num_experts_per_tok": 3}
    | {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 2.0,
    },
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_UNPADDED = _SMALL | {"pad_token_id": None}
_PHI3 = _UNPADDED | {"model_type": "phi3"}
_LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + pair / 4 for pair in range(12)],
    "long_factor": [2.0 + pair for pair in range(12)],
}
_QWEN35 = _UNPADDED | {
    "model_type": "qwen3_5_text",
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_SLIDING = _UNPADDED | {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = RELEASED_ARCHITECTURES | {
    "qwen3.5": _QWEN35,
    "qwen3.5-moe": _QWEN35
    | {"model_type": "qwen3_5_moe_text", "num_experts": 6, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "gemma3": _SLIDING
    | {"model_type": "gemma3_text", "head_dim": 64, "query_pre_attn_scalar": 48, "rope_local_base_freq": 50.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "olmo3": _SLIDING | {"model_type": "olmo3", "rope_scaling": YARN},
    "qwen3-yarn": _QWEN3 | {"rope_scaling": YARN},
    "mistral": _SMALL | {"model_type": "mistral", "head_dim": 64, "sliding_window": None},
    "granite": RELEASED_ARCHITECTURES["granite-moe"]
    | {"model_type": "granite", "intermediate_size": 160, "mlp_bias": True},
    # With YaRN, which must leave the layer without rotation unscaled too.
    "smollm3": _UNPADDED | {"model_type": "smollm3", "no_rope_layer_interval": 2, "rope_parameters": YARN},
    # Heads of 48 channels, which like Phi-3-mini's 96 fill three quarters of a kernel's.
    "phi3": _PHI3 | {"num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": 47},
    "phi4-mini": _PHI3
    | {"partial_rotary_factor": 0.75, "rope_scaling": _LONGROPE, "original_max_position_embeddings": 256}
    | {"max_position_embeddings": 8192, "sliding_window": 16384, "tie_word_embeddings": True},
}
CPU = torch.device("cpu")


def random_decoder(
    recipe="nvfp4", architecture="qwen3", device=CPU, backend=None, seed=0, storage="auto", **changes
):
    config = ModelConfig.from_dict(ARCHITECTURES[architecture] | changes)
    return Decoder(config, recipe, device, backend).randomize(seed, deviation=0.1, storage=storage)


@torch.no_grad()
def randomized(model):
    """With every parameter random and exact in BF16, gains and biases included."""
    for name, parameter in model.named_parameters():
        # A norm stays near where transformers starts it, which is 1 or 0. DeltaNet's heads forget slowly.
        mean = parameter.mean().round() if "norm" in name else -4 * name.endswith("A_log")
        deviation = 0.5 if "conv1d" in name else 0.1
        parameter.copy_((deviation * torch.randn_like(parameter) + mean).bfloat16())
    return model.eval()


def transformers_model(architecture, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    # transformers writes into the rotary settings that it is given.
    stated = copy.deepcopy(ARCHITECTURES[architecture] | changes)
    return randomized(AutoModelForCausalLM.from_config(AutoConfig.for_model(**stated)))


def save_with_tokenizer(model, folder, **options):
    model.save_pretrained(folder, **options)
    train_tokenizer(["What is 1 + 2?"], 272).save(folder)
    return folder
