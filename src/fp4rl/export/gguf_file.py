"""Writing a GGUF file with the model's own codes and scales, and reading its weights back for the check."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp4rl.backends import Backend
from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.export.gguf_layout import (
    ARCHITECTURES,
    SUPERBLOCK,
    check_model,
    context_length,
    parts_of,
    rope_divisors,
    settings,
)
from fp4rl.export.gguf_vocabulary import GGUFVocabulary, read_vocabulary
from fp4rl.formats.elements import E4M3
from fp4rl.formats.scale_rules import BLOCK
from fp4rl.models import Decoder, ModelConfig
from fp4rl.models.files.layouts import WeightOf, as_held, lifted
from fp4rl.models.files.naming import projection_names
from fp4rl.models.files.nvfp4 import packed_weight
from fp4rl.nn import QuantizedLayer
from fp4rl.recipes import get_recipe

GGUF_FILE = "model.gguf"
_SCALES = SUPERBLOCK // BLOCK


def _library() -> Any:
    try:
        import gguf
    except ImportError:
        raise UsageError("format is 'gguf', but that needs an extra: pip install 'fp4rl[gguf]'.") from None
    return gguf


def check_gguf(model: Decoder, tokenizer: Tokenizer) -> list[str]:
    """Refuses what llama.cpp would not compute as we do, and returns warnings. The model may be empty."""
    _library()
    check_model(model)
    warnings = read_vocabulary(tokenizer, model.config.vocabulary).warnings
    if (length := context_length(model.config)) < model.config.max_positions:
        return [
            *warnings,
            f"llama.cpp is not given the model's sliding window, so the file's context is {length:,} tokens.",
        ]
    return warnings


def _superblocks(codes: Tensor, block_scales: Tensor) -> Tensor:
    """Four scales, then four blocks. Our byte j of a block holds elements 2j and 2j + 1, and theirs j and j + 8."""
    elements = torch.stack([codes & 15, codes >> 4], -1)
    low, high = elements.view(*codes.shape[:-1], -1, 2, BLOCK // 2).unbind(-2)
    blocks = (low | high << 4).view(*codes.shape[:-1], -1, SUPERBLOCK // 2)
    return torch.cat([block_scales.unflatten(-1, (-1, _SCALES)), blocks], -1).flatten(-2)


def _from_superblocks(packed: Tensor) -> tuple[Tensor, Tensor]:
    sizes = [_SCALES, SUPERBLOCK // 2]
    block_scales, blocks = packed.unflatten(-1, (-1, sum(sizes))).split(sizes, -1)
    blocks = blocks.flatten(-2).unflatten(-1, (-1, BLOCK // 2))
    even, odd = torch.cat([blocks & 15, blocks >> 4], -1).flatten(-2).unflatten(-1, (-1, 2)).unbind(-1)
    return even | odd << 4, block_scales.flatten(-2)


def _tensors(model: Decoder, weight_of: WeightOf) -> Iterator[tuple[str, Tensor, str]]:
    """Each with the name of its GGML type."""
    layers = {f"{name}.weight": layer for name, layer in model.quantized_layers()}
    for name, parameter in model.base_parameters().items():
        layer = layers.get(name)
        held = None if layer is None else lifted(layer, weight_of(name, layer))
        for module, rows, factor in parts_of(model.config, name, parameter.shape):
            key = f"{module}.{name.rpartition('.')[2]}"
            if held is None:
                # Our kernels round gains and biases to BF16.
                yield key, parameter.detach()[rows].bfloat16().float() * factor, "F32"
            elif held.codes is None and factor != 1:
                yield key, held.expanded[..., rows, :].float() * factor, "F32"
            elif held.codes is None:
                yield key, held.expanded[..., rows, :].view(torch.uint8), "BF16"
            else:
                assert held.block_scales is not None and held.scale is not None
                block_scales = held.block_scales.view(torch.uint8)
                yield key, _superblocks(held.codes[..., rows, :], block_scales[..., rows, :]), "NVFP4"
                scale = held.scale.expand(parameter.shape[:-1])[..., rows[0]]
                yield f"{module}.scale", scale.flatten() * factor, "F32"
    if (divisors := rope_divisors(model.config)) is not None:
        yield "rope_freqs.weight", divisors, "F32"


def _add_vocabulary(writer: Any, vocabulary: GGUFVocabulary) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(vocabulary.splitting)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types([int(_library().TokenType[kind]) for kind in vocabulary.kinds])
    writer.add_token_merges(vocabulary.merges)
    for role, token in vocabulary.special_ids.items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)
    writer.add_add_bos_token(vocabulary.adds_bos)
    if isinstance(template := vocabulary.chat_template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
    elif template:
        writer.add_chat_template(template)


def _forbid_fp4_activations(writer: Any, names: list[str]) -> None:
    """On Blackwell, llama.cpp would otherwise read prompts in W4A4. The gguf package has no names for these keys."""
    if names:
        writer.add_array("general.tensor_extra.name", names)
        writer.add_array("general.tensor_extra.prec_a4", [False] * len(names))


def write_gguf(
    folder: Path, model: Decoder, tokenizer: Tokenizer, weight_of: WeightOf = as_held, decoded: bool = False
) -> None:
    """`decoded` says that `weight_of` gives BF16, whatever the model holds."""
    gguf = _library()
    architecture = ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(folder / GGUF_FILE, architecture, use_temp_file=True)
    is_nvfp4 = model.has_nvfp4_weights and not decoded
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_NVFP4" if is_nvfp4 else "MOSTLY_BF16"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in settings(model.config).items():
        adders[type(value)](f"{architecture}.{key}", value)
    _add_vocabulary(writer, read_vocabulary(tokenizer, model.config.vocabulary))
    # The header lists every tensor, so they wait on disk. The system's folder for that is often too small.
    with tempfile.TemporaryFile(dir=folder) as writer.temp_file, contextlib.closing(writer):
        in_nvfp4 = []
        for name, tensor, kind in _tensors(model, weight_of):
            array = tensor.contiguous().cpu().numpy()
            writer.add_tensor(name, array, raw_dtype=gguf.GGMLQuantizationType[kind])
            if kind == "NVFP4":
                in_nvfp4.append(name)
        _forbid_fp4_activations(writer, in_nvfp4)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def read_gguf(folder: Path, config: ModelConfig, device: torch.device, backend: Backend) -> Decoder:
    """The weights of a file that write_gguf() made from a model with this `config`, with BF16 activations."""
    stored = {tensor.name: tensor for tensor in _library().GGUFReader(folder / GGUF_FILE).tensors}

    def read(name: str) -> Tensor:
        tensor = torch.from_numpy(np.array(stored[name].data)).to(device)
        return tensor.view(torch.bfloat16).float() if stored[name].tensor_type.name == "BF16" else tensor

    kept = {
        projection: "bf16"
        for name, layer in Decoder(config, "bf16", device, backend).projections().items()
        for projection in projection_names(config, name)
        if f"{parts_of(config, f'{name}.weight', layer.weight.shape)[0].module}.scale" not in stored
    }
    model = Decoder(config, get_recipe({"base": "nvfp4-w4a16", "overrides": kept}), device, backend)
    for name, parameter in model.base_parameters().items():
        owner, _, leaf = name.rpartition(".")
        layer = model.get_submodule(owner)
        shape = parameter.shape
        parts = parts_of(config, name, shape)
        order = torch.cat([part.rows for part in parts]).argsort().to(device)
        along = -1 if len(shape) == 1 else -2
        if leaf != "weight" or f"{parts[0].module}.scale" not in stored:
            values = torch.cat([read(f"{part.module}.{leaf}") / part.factor for part in parts], along)
            model.set_parameter(name, values.index_select(along, order), trainable=False)
            continue
        assert isinstance(layer, QuantizedLayer)
        packed = torch.cat([read(f"{part.module}.weight") for part in parts], along)
        codes, block_scales = _from_superblocks(packed.index_select(along, order))
        row_scales = []
        for part in parts:
            scale = read(f"{part.module}.scale").view(*shape[:-2], 1) / part.factor
            row_scales.append(scale.expand(*shape[:-2], len(part.rows)))
        layer.store.hold(packed_weight(codes, block_scales.view(E4M3), torch.cat(row_scales, -1)))
        layer.weight.requires_grad_(False)
    return model
