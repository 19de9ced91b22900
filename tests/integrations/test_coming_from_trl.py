"""The page that maps TRL's options to ours is complete, and names only what exists."""

import dataclasses
import re
from pathlib import Path

import pytest

from fp4rl.cli.options import typed_names
from fp4rl.cli.train import Options
from fp4rl.errors import UsageError
from fp4rl.train.settings_file import typed_settings

PAGE = (Path(__file__).parents[2] / "docs/coming-from-trl.md").read_text()


def fields(kind):
    return {field.name for field in dataclasses.fields(kind)}


def test_it_names_every_option_of_grpoconfig():
    trl = pytest.importorskip("trl")
    from transformers import TrainingArguments

    first_cells = " ".join(re.findall(r"(?m)^\| (.*?) \|", PAGE))
    own = fields(trl.GRPOConfig) - fields(TrainingArguments)
    assert "num_generations" in own
    assert own - set(re.findall(r"`(\w+)[`=]", first_cells)) == set()


def test_each_of_our_flags_on_it_exists():
    flags = re.findall(r"(?<![\w-])--[a-z][\w-]*", PAGE)
    names = {name.removeprefix("no_") for name in typed_names(flags)}
    assert "group_size" in names
    assert names - fields(Options) == set()


def test_a_file_with_trls_name_is_told_ours_and_not_the_nearest_spelling():
    with pytest.raises(UsageError, match="Did you mean 'kl_weight'"):
        typed_settings(Options, {"beta": 0.04}, "job.yaml")
