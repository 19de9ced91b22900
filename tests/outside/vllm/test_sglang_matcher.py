"""SGLang's own functions say which layers it takes for unquantized. Its package needs a GPU's libraries to import."""

import ast
import functools
import importlib.metadata
import json
import re
import types

import pytest

from fp4rl.models.files.layouts import write_layout
from fp4rl.models.files.nvfp4 import DIALECTS
from tests.support.models import random_decoder

MATCHERS = {
    "utils.py": ("_module_path_match", "_FALLBACK_FUSED_SHARDS", "is_layer_skipped"),
    "modelopt_quant.py": ("_compile_exclusion_pattern", "is_layer_excluded"),
    "compressed_tensors/utils.py": (
        "should_ignore_layer",
        "check_equal_or_regex_match",
        "_is_equal_or_regex_match",
    ),
}


@pytest.fixture(scope="module")
def sglang():
    """Those definitions, out of the installed source."""
    folder = importlib.metadata.distribution("sglang").locate_file("sglang/srt/layers/quantization")
    body = ast.parse("from __future__ import annotations").body
    for file, names in MATCHERS.items():
        for node in ast.walk(ast.parse((folder / file).read_text())):
            is_function = isinstance(node, ast.FunctionDef) and node.name in names
            if is_function or (isinstance(node, ast.AnnAssign) and ast.unparse(node.target) in names):
                body.append(node)
    space = {"re": re, "lru_cache": functools.lru_cache, "MappingProxyType": types.MappingProxyType}
    exec(compile(ast.Module(body, []), "sglang", "exec"), space)
    return types.SimpleNamespace(**space)


def is_unquantized(sglang, form, ignored, module):
    """Asks what SGLang's two configuration classes ask."""
    are_experts = module.endswith("experts")
    if form == "compressed-tensors":
        parts = [f"{module}.0.{part}_proj" for part in ("gate", "up", "down")] if are_experts else [module]
        return all(sglang.should_ignore_layer(part, ignored) for part in parts)
    is_excluded = sglang.is_layer_excluded(types.SimpleNamespace(exclude_modules=ignored), module)
    return is_excluded or (not are_experts and sglang.is_layer_skipped(module, ignored))


@pytest.mark.parametrize("form", DIALECTS)
@pytest.mark.parametrize("architecture", ["qwen3-moe-mixed", "granite-moe"])
def test_sglang_leaves_out_the_layers_in_bf16_and_no_other(sglang, tmp_path, architecture, form):
    # Layer 1 is kept, and layer 10 starts with its name.
    recipe = {"base": "nvfp4-w4a16", "overrides": {"layers.1": "bf16", "layers.0.mlp": "bf16"}}
    model = random_decoder(recipe, architecture, num_hidden_layers=11)
    write_layout(tmp_path, model, form, {})
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    experts = "block_sparse_moe.experts" if architecture == "granite-moe" else "mlp.experts"
    for name, layer in model.projections().items():
        module = f"model.{name.partition('mlp')[0]}{experts}" if layer.weight.dim() == 3 else f"model.{name}"
        assert is_unquantized(sglang, form, ignored, module) == (layer.recipe.weight.format == "bf16"), module
