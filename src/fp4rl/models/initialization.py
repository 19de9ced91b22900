"""Qwen3 models that start from nothing: small ones to warm-start, and real shapes to time."""

from collections.abc import Iterable

from fp4rl.chat import Tokenizer
from fp4rl.errors import require
from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.architecture.presets import QWEN3, QWEN3_MOE

_END = "<|end|>"
_CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] + '\\n' }}{% endfor %}"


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
    config = QWEN3 | {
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
        config |= QWEN3_MOE | {
            "num_experts": experts,
            "num_experts_per_tok": top_k,
            "moe_intermediate_size": expert_width,
        }
    return ModelConfig.from_dict(config)
