"""Small models whose widths GGUF takes, and a small tokenizer for each of llama.cpp's splitting rules."""

import tokenizers
import torch
from tokenizers import decoders, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fp4rl.chat import Tokenizer
from tests.support.models import random_decoder

WIDTHS = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "moe_intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "mlp_bias": False,
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] + '\\n' + m['content'] }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
TEXTS = [
    "What is 1234567 + 89? It's 1,234,656, isn't it... I'LL say WE'VE won.",
    "def camelCase(x):\n    return x**2  # HTTPServer/path/to//\n\n\n\tdone \r\n",
    "Größe: naïve café, 数学の問題, Привет, नमस्ते, 🙂🙂 ½ ²",
    "  two spaces,   three\n 12 345  6\n",
    "<|im_start|>user\n<think>a</think> b<|im_end|>\n",
]


def wide_decoder(recipe, architecture, **changes):
    """With random gains and biases too."""
    model = random_decoder(recipe, architecture, **WIDTHS | changes)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def splitting_tokenizer(splitting, size=1000, **options):
    """Its merges cross every boundary, so that a text which is split elsewhere gets other ids."""
    bytes_alone = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer, bpe.decoder = bytes_alone, decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size - 3,
        special_tokens=["<|begin|>", "<|stop|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pieces = [text[start : start + 3] for text in TEXTS[:-1] for start in range(len(text))]
    bpe.train_from_iterator(pieces, trainer)
    bpe.add_tokens(["<think>", "</think>"])
    built_in = {
        "digits": pre_tokenizers.Digits(individual_digits=True),
        "gpt-2": pre_tokenizers.ByteLevel(add_prefix_space=False),
    }
    steps = [
        built_in.get(s) or pre_tokenizers.Split(tokenizers.Regex(s), "isolated") for s in splitting.steps
    ]
    bpe.pre_tokenizer = pre_tokenizers.Sequence(steps + [bytes_alone] * (splitting.steps[-1] != "gpt-2"))
    bpe.model.ignore_merges = splitting.takes_whole_words
    options = {"eos_token": "<|stop|>", "chat_template": CHATML} | options
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=bpe, **options), {})
