"""PEFT adapters as trainers leave them: with a tokenizer, inside the base's folder, or under other keys."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.models import LoRA, load_model, locate, save_model
from tests.support.adapters import with_random_b
from tests.support.commands import results
from tests.support.models import CPU

CONFIG, FACTORS = "adapter_config.json", "adapter_model.safetensors"
TEMPLATE = "{% for m in messages %}### {{ m.role }}: {{ m.content }}\n{% endfor %}### assistant:"
CHAT = [{"role": "user", "content": "1 + 2"}]
BOTH = "holds a model and an adapter"


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    model = with_random_b(load_model(tiny_model, "bf16", CPU, lora=LoRA(2)))
    folder = tmp_path_factory.mktemp("saved")
    save_model(model, Tokenizer.load(tiny_model), folder)
    return folder, model.adapter_parameters()


@pytest.fixture
def adapter(saved, tmp_path):
    """PEFT's two files alone."""
    (tmp_path / "adapter").mkdir()
    for name in (CONFIG, FACTORS):
        shutil.copy(saved[0] / name, tmp_path / "adapter")
    return tmp_path / "adapter"


def assert_loads(folder, saved):
    torch.testing.assert_close(load_model(folder, "bf16", CPU).adapter_parameters(), saved[1], rtol=0, atol=0)


def change_config(adapter, **changes):
    (adapter / CONFIG).write_text(json.dumps(json.loads((adapter / CONFIG).read_text()) | changes))


@pytest.mark.parametrize("files", ["tokenizer", "template", "config"])
def test_an_adapters_own_template_is_used(tiny_model, adapter, files):
    base = Tokenizer.load(tiny_model)
    if files == "tokenizer":
        base.inner.chat_template = TEMPLATE
        base.inner.save_pretrained(adapter)
    elif files == "template":
        (adapter / "chat_template.jinja").write_text(TEMPLATE)
    else:
        (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    tokenizer = locate(adapter).load_tokenizer()
    assert tokenizer.render([CHAT], {}) == ["### user: 1 + 2\n### assistant:"]
    assert set(tokenizer.stop_ids) == set(base.stop_ids)


def test_what_an_adapters_tokenizer_lacks_is_the_bases(tiny_model, adapter, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [7]}))
    own = Tokenizer.load(base).inner
    template = own.chat_template
    own.chat_template = None
    own.eos_token = own.convert_ids_to_tokens(9)
    own.save_pretrained(adapter)
    tokenizer = locate(base, adapter).load_tokenizer()
    assert tokenizer.inner.chat_template == template
    assert tokenizer.stop_ids[0] == 9 and 7 in tokenizer.stop_ids


def test_a_merge_has_the_adapters_template(adapter, tmp_path):
    (adapter / "chat_template.jinja").write_text(TEMPLATE)
    results(tmp_path, "export", adapter, "--merge", "--out", tmp_path / "out", "--max-new-tokens", 2)
    assert Tokenizer.load(tmp_path / "out").inner.chat_template == TEMPLATE


@pytest.fixture
def both(tiny_model, adapter):
    change_config(adapter, base_model_name_or_path="/no/longer/there")
    return shutil.copytree(tiny_model, adapter, dirs_exist_ok=True)


def test_an_adapter_in_its_bases_folder_is_applied(both, saved):
    with pytest.warns(UserWarning, match=BOTH):
        assert_loads(both, saved)
    assert locate(both, saved[0]).adapter == saved[0]


@pytest.mark.slow
@pytest.mark.filterwarnings(f"ignore:.*{BOTH}")
@pytest.mark.parametrize("prepare", ["none", "quick"])
def test_a_run_continues_an_adapter_in_its_bases_folder(both, make, tmp_path, prepare):
    list(make(model=str(both), prepare=prepare, steps=1).run())
    source = locate(tmp_path / "run")
    assert source.base == (both if prepare == "none" else tmp_path / "run/prepared/base")
    assert load_model(source, "bf16", CPU).lora.rank == 2


def test_the_bases_config_beside_an_adapter_makes_no_whole_model(tiny_model, adapter, saved):
    shutil.copy(tiny_model / "config.json", adapter)
    assert_loads(adapter, saved)


def respell(adapter, *spellings):
    tensors = load_file(adapter / FACTORS).items()
    renamed = {key.replace(*change): tensor.clone() for change in spellings for key, tensor in tensors}
    save_file(renamed, adapter / FACTORS)


@pytest.mark.parametrize(
    "spelling",
    [
        (".weight", ".default.weight"),
        (".weight", ".my-adapter.weight"),
        ("base_model.model.", ""),
        ("base_model.model.model.", ""),
        ("base_model.", "_orig_mod.base_model."),
        ("base_model.model.", "module.base_model.model._orig_mod."),
        (".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."),
    ],
)
def test_a_trainers_spelling_of_the_keys_changes_no_weight(adapter, saved, spelling):
    respell(adapter, spelling)
    assert_loads(adapter, saved)


@pytest.mark.parametrize(
    ("spellings", "message"),
    [
        ([(".weight", ".first.weight"), (".weight", ".second.weight")], "several adapters"),
        ([("", ""), ("base_model.model.", "")], "several adapters"),
        (
            [("base_model.", "audio_tower.")],
            r"audio_tower.*keys look like base_model\.model\.model\.layers",
        ),
        ([("mlp.up_proj", "mlp.gate")], "routers, gates and vision towers take no adapter"),
    ],
)
def test_keys_that_are_no_single_adapter_of_this_model_are_named(adapter, spellings, message):
    respell(adapter, *spellings)
    with pytest.raises(UsageError, match=message):
        load_model(adapter, "bf16", CPU)


def test_lora_ga_is_read_as_peft_reads_it_and_says_which_base_it_needs(adapter, saved):
    change_config(adapter, init_lora_weights="lora_ga", lora_ga_config={"direction": "ArB2r"})
    with pytest.warns(UserWarning, match="changed the base"):
        assert_loads(adapter, saved)
