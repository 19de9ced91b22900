"""Prints the oldest release of each dependency that pyproject.toml admits, as requirements for pip."""

import tomllib
from pathlib import Path

# Older ones cannot be installed beside transformers and NumPy, or fail a test: filelock's lock ignores the umask,
# and pydantic writes another schema for a recursive type.
_OLDEST_THAT_WORK = {"huggingface-hub": "1.5", "tokenizers": "0.22.1", "matplotlib": "3.8.4"}
_OLDEST_THAT_WORK |= {"filelock": "3.24", "pydantic": "2.9"}


def floors():
    """Without torch, whose build the caller chooses."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    stated = dict(line.split(">=") for line in [*project["dependencies"], *extras["serve"], *extras["gguf"]])
    return {name: floor for name, floor in (stated | _OLDEST_THAT_WORK).items() if name != "torch"}


if __name__ == "__main__":
    print(*(f"{name}=={floor}" for name, floor in floors().items()))
