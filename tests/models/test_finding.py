import pytest
from huggingface_hub import constants

from fp4rl.errors import UsageError
from fp4rl.models import find_model


@pytest.mark.hub
def test_a_hub_model_is_fetched_once_and_then_found_offline(tmp_path, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    folder = find_model(name, weights=False)
    assert folder.is_relative_to(tmp_path) and (folder / "tokenizer.json").exists()
    assert not list(folder.glob("*.safetensors"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model(name, weights=False) == folder
    with pytest.raises(UsageError, match="the hub did not serve it"):
        find_model("HuggingFaceTB/SmolLM2-360M-Instruct")
