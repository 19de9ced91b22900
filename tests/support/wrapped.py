"""Small checkpoints in the form that Qwen3.5 and Gemma 3 are published in: a text model beside other parts."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import ARCHITECTURES, randomized, save_with_tokenizer

_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 96}
_QWEN_VISION |= {"patch_size": 4, "num_position_embeddings": 16}
_GEMMA_VISION = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_GEMMA_VISION |= {"patch_size": 4, "image_size": 16, "vision_use_head": False}
PROCESSOR = {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 4}


def prediction_head(theirs):
    """Qwen3.5's MTP head, from transformers' own modules. transformers does not have it."""
    text = theirs.model.language_model
    width = text.config.hidden_size
    head = torch.nn.Module()
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head.add_module(name, type(text.norm)(width))
    head.fc = torch.nn.Linear(2 * width, width, bias=False)
    head.layers = torch.nn.ModuleList([type(text.layers[-1])(text.config, len(text.layers) - 1)])
    return randomized(head)


def save_wrapped(architecture, folder, **changes):
    """Returns transformers' model, and its MTP head if the family has one."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = copy.deepcopy(ARCHITECTURES[architecture] | changes)
    is_gemma = architecture == "gemma3"
    config = AutoConfig.for_model(
        text["model_type"].removesuffix("_text"),
        text_config=text,
        vision_config=dict(_GEMMA_VISION if is_gemma else _QWEN_VISION),
        **({"mm_tokens_per_image": 4} if is_gemma else {}),
    )
    theirs = randomized(AutoModelForImageTextToText.from_config(config))
    save_with_tokenizer(theirs, folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    if is_gemma:
        return theirs, None
    head = prediction_head(theirs)
    tensors = load_file(folder / "model.safetensors") | head.state_dict(prefix="mtp.")
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    return theirs, head
