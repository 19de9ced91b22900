"""The engines without a GPU, without what only serving needs, and without a network."""

import importlib.machinery
import os
import sys
from unittest.mock import MagicMock

import pytest

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    # Otherwise vLLM finds its own address by aiming a socket at a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


class Absent:
    """An import hook that makes up packages which are imported but never used here."""

    def __init__(self, *names):
        self.names = names

    def find_spec(self, name, path=None, target=None):
        is_absent = name.partition(".")[0] in self.names
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


sys.meta_path.append(Absent("llguidance", "xgrammar", "partial_json_parser", "setproctitle"))


@pytest.fixture
def _without_torchvision(monkeypatch):
    """vLLM imports it for any model with a vision tower. transformers must know first that it is absent."""
    import transformers.image_processing_backends  # noqa: F401

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Absent("torchvision")])


@pytest.fixture(autouse=True, scope="session")
def _caches(tmp_path_factory):
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("cache"))
