"""The settings of published models, as their config.json files spell them. longrope's factors are made up."""

_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "rope_theta"),
)
_LONGROPE = {
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1 + pair / 30 for pair in range(48)],
        "long_factor": [1.0 + pair for pair in range(48)],
    },
    "original_max_position_embeddings": 4096,
    "sliding_window": 262144,
}


def _config(*values, **others):
    return dict(zip(_KEYS, values, strict=True)) | others


PUBLISHED = {
    "Mistral-7B-v0.1": _config("mistral", 32000, 4096, 14336, 32, 32, 8, 32768, 1e4, sliding_window=4096),
    "Mistral-7B-v0.3": _config("mistral", 32768, 4096, 14336, 32, 32, 8, 32768, 1e6, sliding_window=None),
    "Mistral-Small-24B": _config("mistral", 131072, 5120, 32768, 40, 32, 8, 32768, 1e8)
    | {"head_dim": 128, "sliding_window": None},
    "granite-3.3-2b": _config("granite", 49159, 2048, 8192, 40, 32, 8, 131072, 1e7)
    | {"attention_multiplier": 1 / 64, "tie_word_embeddings": True},
    "SmolLM3-3B": _config("smollm3", 128256, 2048, 11008, 36, 16, 4, 65536, 5e6),
    "Phi-3-mini-4k": _config("phi3", 32064, 3072, 8192, 32, 32, 32, 4096, 1e4, sliding_window=2047),
    "Phi-3.5-mini": _config("phi3", 32064, 3072, 8192, 32, 32, 32, 131072, 1e4) | _LONGROPE,
    "Phi-4": _config("phi3", 100352, 5120, 17920, 40, 40, 10, 16384, 2.5e5, sliding_window=None),
    "Phi-4-mini": _config("phi3", 200064, 3072, 8192, 32, 24, 8, 131072, 1e4)
    | _LONGROPE
    | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True},
    "Qwen3-4B with YaRN": _config("qwen3", 151936, 2560, 9728, 36, 32, 8, 40960, 1e6, head_dim=128)
    | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}},
}
