"""Other systems, as far as Linux can play them."""

import json
import os
import platform
import subprocess
import sys

import pytest

from tests.support.commands import status

# torch comes first, since it would itself look for Windows' libraries.
AS_ON_WINDOWS = """
import importlib, json, os, platform, signal, sys, torch
platform.system = lambda: "Windows"
sys.modules["fcntl"] = sys.modules["resource"] = None
del signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, os.fork, os.sysconf

import fp4rl.objectives
model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
fp4rl.convert(model, "nvfp4")
model(torch.ones(2, 32)).sum().backward()
failures = {"converted": isinstance(model[0], fp4rl.Linear)}
for name in sys.argv[1:]:
    try:
        importlib.import_module(f"fp4rl.{name}")
    except ImportError as error:
        failures[name] = str(error)
print(json.dumps(failures))
"""


def test_on_windows_the_library_works_and_the_rest_names_the_system():
    refused = ["train", "sampler", "learner", "tasks", "export", "evaluation"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", AS_ON_WINDOWS, *refused], env=environment)
    found = json.loads(printed.splitlines()[-1])
    assert found.pop("converted") and list(found) == refused
    assert all(
        message.startswith("this system is Windows, but fp4rl needs Linux") for message in found.values()
    )


def test_a_command_fails_in_one_line_on_windows(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    assert status("--version") == 0 and status("demo", "--out", tmp_path / "demo") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "needs Linux" in line and not (tmp_path / "demo").exists()


def test_a_command_warns_on_macos(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with pytest.warns(UserWarning, match="never run on macOS"):
        assert status("recipes") == 0
