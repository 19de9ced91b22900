"""Qwen3 models that start from nothing: small ones to warm-start, and real shapes to time."""

from collections.abc import Iterable
from typing import Any

from fp4rl.errors import require
from fp4rl.models.config import ModelConfig
from fp4rl.models.tokenizer import Tokenizer

_END = "<|end|>"
_CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] + '\\n' }}{% endfor %}"

_QWEN3: dict[str, Any] = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}
_QWEN3_MOE = _QWEN3 | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "norm_topk_prob": True,
}
_FULL_SIZE = {
    "vocab_size": 151936,
    "head_dim": 128,
    "num_attention_heads": 32,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
}

QWEN3_4B = (
    _QWEN3
    | _FULL_SIZE
    | {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    }
)
QWEN3_30B_A3B = (
    _QWEN3_MOE
    | _FULL_SIZE
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
)
QWEN3_32B = (
    _QWEN3
    | _FULL_SIZE
    | {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
    | {"num_attention_heads": 64, "num_key_value_heads": 8}
)

TINY_SHAPE = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
}
SMOLLM2_135M = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
SMOLLM2_360M = SMOLLM2_135M | {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
}


def train_tokenizer(texts: Iterable[str], size: int) -> Tokenizer:
    """Byte-level BPE with one token for each digit."""
    import tokenizers
    from tokenizers import decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    alphabet = pre_tokenizers.ByteLevel.alphabet()
    require(size > len(alphabet), "vocab_size", size, f"be more than the {len(alphabet)} single bytes")
    bpe = tokenizers.Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator(texts, trainer)
    inner = PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token=_END, pad_token=_END, chat_template=_CHAT_TEMPLATE
    )
    return Tokenizer(inner, {})


def small_qwen3(
    tokenizer: Tokenizer, layers: int, width: int, experts: int = 0, top_k: int = 2
) -> ModelConfig:
    """With `experts`, a token's experts together are about as wide as the dense MLP."""
    require(width % 64 == 0 and width > 0, "width", width, "be a positive multiple of 64")
    head_dim = 64 if width >= 256 else 32
    config = _QWEN3 | {
        "vocab_size": -(-len(tokenizer.inner) // 16) * 16,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // head_dim,
        "num_key_value_heads": width // head_dim,
        "head_dim": head_dim,
        "rope_theta": 10000.0,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "eos_token_id": tokenizer.stop_ids[0],
    }
    if experts:
        expert_width = max(3 * width // top_k // 32, 1) * 32
        config |= _QWEN3_MOE | {
            "num_experts": experts,
            "num_experts_per_tok": top_k,
            "moe_intermediate_size": expert_width,
        }
    return ModelConfig.from_dict(config)
