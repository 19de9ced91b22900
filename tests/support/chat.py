"""A tokenizer with ChatML's template and reasoning tags, whose files name only another end of text."""

from fp4rl.chat import Tokenizer
from fp4rl.models.initialization import train_tokenizer

CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if thinking %}<think>\n{% endif %}{% endif %}"
)


def chatml_tokenizer():
    inner = train_tokenizer(["What is 1 + 2?"], 260).inner
    inner.add_special_tokens(
        {"additional_special_tokens": ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]}
    )
    inner.chat_template = CHATML
    return Tokenizer(inner, {})
