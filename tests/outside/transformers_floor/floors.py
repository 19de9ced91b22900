"""Prints the oldest release of each dependency that pyproject.toml admits, as requirements for pip."""

import tomllib
from pathlib import Path


def floors():
    """Without torch, whose build the caller chooses."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    stated = dict(line.split(">=") for line in [*project["dependencies"], *extras["serve"], *extras["gguf"]])
    return {name: floor for name, floor in stated.items() if name != "torch"}


if __name__ == "__main__":
    print(*(f"{name}=={floor}" for name, floor in floors().items()))
