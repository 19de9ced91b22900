"""Small tokenizers with the real chat templates that TRL ships, or with a given one."""

import functools
import importlib.util
from pathlib import Path

from fp4rl.chat import Tokenizer
from fp4rl.models.initialization import train_tokenizer

# Each real template that is tried, with the token that closes its turns.
CLOSING = {
    **dict.fromkeys(
        ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_coder", "smollm2", "phi4"], "<|im_end|>"
    ),
    **dict.fromkeys(["qwen3_5_think", "qwen3_5_nothink", "qwen3_8"], "<|im_end|>"),
    **dict.fromkeys(["llama3_1", "llama3_2"], "<|eot_id|>"),
    **dict.fromkeys(["mistral", "mistral_v2", "mistral_v3"], "</s>"),
}


def tokenizer_for(template, closing="<|im_end|>"):
    inner = train_tokenizer(["What is 1 + 2?"], 260).inner
    inner.add_special_tokens({"eos_token": closing, "bos_token": "<s>"})
    inner.chat_template = template
    return Tokenizer(inner, {})


@functools.cache
def tokenizer_with(name):
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return tokenizer_for((folder / f"{name}.jinja").read_text(), CLOSING.get(name, "<|im_end|>"))


def text_of(tokenizer, ids):
    return tokenizer.decode([ids], special_tokens=True)[0]
