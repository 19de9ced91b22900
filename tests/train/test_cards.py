"""Model cards are valid, true, and fit to be published."""

import getpass
import re
import shlex
import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from fp4rl.diagnostics.cards import Origin, code, data_name
from fp4rl.models import locate
from fp4rl.preparation.stages import is_as_prepared
from fp4rl.publishing import own_card
from tests.support.commands import results, status, write_rows

LICENCE = "---\nlicense: other\nlicense_name: mine-1.0\nlicense_link: https://example.org/terms\n---\nText"


def card_of(folder):
    return ModelCard.load(folder / "README.md")


def run_its_command(card, **places):
    (command,) = re.findall(r"(?m)^fp4rl (.*)", card.text)
    words = [places.get(word, word) for word in shlex.split(command)]
    assert status(*words, "--prompt", "1 + 1?", "--max-new-tokens", 2, "--device", "cpu") == 0


@pytest.fixture
def published(tiny_model, tmp_path, monkeypatch):
    """The hub's owner/tiny."""
    folder = shutil.copytree(tiny_model, tmp_path / "cache")
    (folder / "README.md").write_text(LICENCE)
    monkeypatch.setattr("fp4rl.models.files.hub.download", lambda name, weights: folder)
    return folder


def test_a_card_tells_every_stage_and_nothing_private(published, make, tmp_path):
    data = write_rows(tmp_path / "sums.jsonl", [{"prompt": "A secret question", "answer": "271828"}])
    (tmp_path / "mine.py").write_text("def ranked(completions): return list(range(len(completions)))")
    flags = ("--data", data, "--steps", 1, "--batch-size", 1, "--device", "cpu")
    assert status("warmstart", "--model", "owner/tiny@v1", *flags, "--out", tmp_path / "warm") == 0
    settings = {"model": tmp_path / "warm", "data": data, "reward": f"{tmp_path}/mine.py:ranked"}
    make(**settings, steps=1).train()
    shutil.rmtree(tmp_path / "warm")
    (trainer := make(**settings, eval_data=data, resume=True)).train()
    card = card_of(trainer.result)
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "base_model": "owner/tiny",
        "base_model_relation": "finetune",
        "license": "other",
        "license_name": "mine-1.0",
        "license_link": "https://example.org/terms",
        "tags": ["fp4rl", "nvfp4"],
    }
    assert re.findall("### (.*)", card.text) == ["Supervised training", "Reinforcement learning"]
    assert re.findall("- Base: (.*)", card.text) == ["`owner/tiny@v1`", "`warm`"]
    *_, last = trainer.folder.rows("metrics.jsonl")
    assert f"Held-out reward: {last['reward/sums.jsonl']:.3f} on `sums.jsonl`" in card.text
    assert f"Recipe: `{trainer.config.recipe}`" in card.text and "Steps: 2," in card.text
    assert not re.search(f"{tmp_path.name}|secret|271828|mine.py", card.content)
    run_its_command(card, MODEL=trainer.result)


def test_an_adapters_card_names_its_base(published, make):
    (trainer := make(model="owner/tiny", lora_rank=2, steps=1)).train()
    card = card_of(trainer.result)
    assert (card.data.library_name, card.data.base_model_relation) == ("peft", "adapter")
    assert "prepared in four bits" not in card.text
    run_its_command(card, BASE="owner/tiny", ADAPTER=trainer.result)


@pytest.mark.parametrize(
    ("is_trained", "flags", "library", "relation", "loads"),
    [
        (False, ("--recipe", "nvfp4-w4a16"), None, "quantized", "vllm serve MODEL\n"),
        (True, (), None, "finetune", "--lora-modules trained=MODEL/adapter"),
        (True, ("--merge", "--allow-lossy-merge"), "transformers", "finetune", "from_pretrained"),
    ],
)
def test_an_exports_card_suits_its_files(
    published, make, tmp_path, is_trained, flags, library, relation, loads
):
    source = "owner/tiny"
    if is_trained:
        (trainer := make(model=source, lora_rank=2, steps=1)).train()
        source = trainer.folder.path
    small = ("--prompts", 2, "--max-new-tokens", 2, "--device", "cpu")
    record = results(tmp_path, "export", source, "--out", tmp_path / "export", *flags, *small)
    card = card_of(tmp_path / "export")
    assert (card.data.library_name, card.data.base_model_relation, card.data.license) == (
        library,
        relation,
        "other",
    )
    assert loads in card.text and f"tokens: {record['served'][0]['gap_mean_abs']:.4g} in" in card.text
    assert ("### Reinforcement learning" in card.text) == is_trained and str(tmp_path) not in card.content


def test_a_preparations_card_has_its_result(published, tmp_path):
    flags = ("--data", "arithmetic:0-3", "--distill-steps", 1, "--max-new-tokens", 2, "--device", "cpu")
    report = results(tmp_path, "prepare", "--model", "owner/tiny", *flags, "--out", tmp_path / "out")
    card = card_of(tmp_path / "out")
    assert (card.data.base_model, card.data.license) == ("owner/tiny", "other")
    assert f"{report['kl_distilled']:.4g} a token" in card.text and "`arithmetic:0-3`" in card.text
    assert is_as_prepared(tmp_path / "out") and str(tmp_path) not in card.content


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_no_file_made_from_a_hub_model_holds_a_local_path(published, make, tmp_path, lora_rank):
    rows = [{"prompt": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(9)]
    data = write_rows(tmp_path / "sums.jsonl", rows)
    (published / "fp4rl_recipe.json").unlink()
    settings = {"data": data, "eval_data": data, "keep_best": True, "lora_rank": lora_rank}
    (trainer := make(model="owner/tiny", **settings, steps=1)).train()
    run, export = trainer.folder, tmp_path / "export"
    small = ("--prompts", 2, "--max-new-tokens", 2, "--device", "cpu")
    assert status("export", run.path, "--out", export, *small) == 0
    for folder in (trainer.result, run.path / "best", run.prepared, export):
        files = [path for path in folder.rglob("*") if path.is_file()]
        assert files and [path for path in files if tmp_path.name.encode() in path.read_bytes()] == []
        assert locate(folder).other_base() is None


def test_an_edited_card_stays_and_none_changes_a_fingerprint(make):
    (trainer := make(steps=1)).train()
    assert card_of(trainer.result).data.license is card_of(trainer.result).data.base_model is None
    path = trainer.result / "README.md"
    before = locate(trainer.result).fingerprint()
    path.write_text(edited := path.read_text().replace("# A language model", "# My model"))
    assert locate(trainer.result).fingerprint() == before and own_card(trainer.result) is None
    make(resume=True).train()
    assert path.read_text() == edited


@pytest.mark.parametrize(
    "text",
    [
        "No front matter",
        "---\nlicense: [a, b]\n---",
        "---\n{[\n---",
        '---\nlicense: "mit\\nbase_model: a"\n---',
    ],
)
def test_a_licence_that_is_not_plainly_stated_is_not_claimed(published, text):
    (published / "README.md").write_text(text)
    assert Origin.of(locate("owner/tiny")).licence == {}


@pytest.mark.parametrize("text", ["a`b``c", "`", "<script>a</script>", "[a](b) *c*", "a\n\n# b\n```", "a\\"])
def test_a_users_text_stays_text(text):
    (_, line, _) = MarkdownIt().parse(code(text))
    assert [(part.type, part.content) for part in line.children] == [("code_inline", " ".join(text.split()))]


def test_no_name_of_a_user_is_given(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    names = map(
        data_name, ("/home/ada", "/data/Ada_sums.csv", "/home/ada/adapt-*.csv", "gym:maze:path=/home/ada")
    )
    assert list(names) == ["local files", "local files", "`adapt-*.csv`", "`gym:maze`"]
