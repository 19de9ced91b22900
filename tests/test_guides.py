"""The README's and the guides' own commands and files, with a tiny model and tiny sizes in place of the real ones."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from fp4rl.recipes.builtin import BUILTIN_RECIPES
from tests.support.commands import status

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "examples/README.md",
    *(ROOT / "docs").rglob("*.md"),
]
HUB_MODEL = re.compile(r"(HuggingFaceTB|Qwen)/\S+")
DATA_FILE = re.compile(r"(problems|train|test|dapo|held-out)\.(jsonl|parquet)")
LENGTH = {"--max-new-tokens": 3}
TINY = {
    # At the default rate, one step's update would be too small to merge.
    "train": LENGTH | {"--steps": 1, "--prompts-per-step": 16, "--group-size": 6, "--lr": 1e-2},
    "prepare": LENGTH,
    "eval": LENGTH | {"--max-problems": 2},
    "generate": LENGTH,
    "export": LENGTH | {"--prompts": 2},
    "mismatch": LENGTH | {"--prompts": 2},
    "align": LENGTH,
    "doctor": {},
}


@pytest.fixture(scope="module")
def published(tiny_model, tmp_path_factory):
    """It has no recipe of ours, and its template has a switch for thinking."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("published") / "model")
    (folder / "fp4rl_recipe.json").unlink()
    template = folder / "chat_template.jinja"
    template.write_text("{% if enable_thinking %}{% endif %}" + template.read_text())
    return folder


def at_tiny_size(words, model):
    words = [str(model) if HUB_MODEL.fullmatch(word) else word for word in words]
    words = ["arithmetic:0-9" if DATA_FILE.fullmatch(word) else word for word in words]
    if words[0] not in TINY:
        return words
    for flag, value in (TINY[words[0]] | {"--device": "cpu"}).items():
        if flag in words:
            words[words.index(flag) + 1] = value
        else:
            words += [flag, value]
    return words


def follow(page, model):
    """Writes each file that the page shows, and runs its commands. Returns how many ran."""
    ran = 0
    for language, block in re.findall(r"```(python|bash)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if language == "python":
            Path(block.split()[1]).write_text(block)
            continue
        for line in block.replace("\\\n", " ").splitlines():
            program, *words = shlex.split(line, comments=True)
            if program == "python":
                runpy.run_path(words[0], run_name="__main__")
            elif program == "fp4rl":
                # The last page to export a run would find the first one's folder.
                shutil.rmtree("served", ignore_errors=True)
                assert status(*at_tiny_size(words, model)) == 0, line
            else:
                assert program in ("pip", "curl", "vllm", "make")
                continue
            ran += 1
    return ran


@pytest.mark.parametrize(
    "pages",
    [
        ["README.md"],
        ["first-run", "large-model", "export-and-serve"],
        ["reasoning-model"],
        ["own-task"],
        ["own-loop"],
        ["finding-a-gap"],
    ],
    ids=lambda pages: pages[0],
)
def test_the_commands_run(published, tmp_path, monkeypatch, pages):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fp4rl.cli.doctor.recipe_names", lambda: [BUILTIN_RECIPES[0].name])
    for page in pages:
        assert follow(page if page.endswith(".md") else f"docs/guides/{page}.md", published) > 0


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_between_pages_leads_somewhere():
    broken = []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            if not linked.exists() or (anchor and anchor not in anchors(linked)):
                broken.append(f"{page.name}: {target}#{anchor}")
    assert len(PAGES) > 20 and broken == []
