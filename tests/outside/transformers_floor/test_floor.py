import json
from importlib import metadata

import pytest
from packaging.version import Version

from fp4rl.chat import Tokenizer
from tests.outside.transformers_floor.floors import floors
from tests.support.models import save_with_tokenizer, transformers_model


def test_the_oldest_releases_are_the_ones_installed():
    assert "transformers" in floors()
    for name, floor in floors().items():
        assert Version(metadata.version(name)) == Version(floor), name


def test_a_byte_level_tokenizer_that_is_labelled_as_llamas_keeps_its_spaces(tmp_path):
    """As R1-Distill-Llama's is. This release of transformers really has the fault."""
    folder, text = save_with_tokenizer(transformers_model("llama"), tmp_path / "model"), "What is 1 + 2?"
    ids, path = Tokenizer.load(folder).encode([text]), folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}))
    with pytest.warns(UserWarning, match="loses this model's spaces"):
        tokenizer = Tokenizer.load(folder)
    assert tokenizer.encode([text]) == ids and tokenizer.decode(ids) == [text]
    tokenizer.save(saved := tmp_path / "saved")
    assert Tokenizer.load(saved).encode([text]) == ids
