"""The parts of a checkpoint that are not its text model. They are never trained, and are saved as they came."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fp4rl.models.files.tensors import TensorReader
from fp4rl.publishing import PROCESSOR_FILES

_OTHER_PART = re.compile(r"(?:model\.)?(visual|vision_tower|multi_modal_projector|mtp)\.")


def is_carried(name: str) -> bool:
    """Whether a tensor belongs to a vision tower or to a head for multi-token prediction."""
    return _OTHER_PART.match(name) is not None


class Carried(NamedTuple):
    """Held on the host, because the checkpoint that they came from may be pruned before the next is written."""

    tensors: Mapping[str, Tensor] = {}
    files: Mapping[str, bytes] = {}

    @classmethod
    def read(cls, reader: TensorReader) -> "Carried":
        tensors = {name: reader.read_decoded(name) for name in reader.files if is_carried(name)}
        paths = (reader.folder / name for name in PROCESSOR_FILES)
        return cls(tensors, {path.name: path.read_bytes() for path in paths if path.exists()})

    def parts(self) -> list[str]:
        """Such as `visual` and `mtp`."""
        return sorted({match[1] for name in self.tensors if (match := _OTHER_PART.match(name))})

    def write_files(self, folder: Path) -> None:
        for name, contents in self.files.items():
            (folder / name).write_bytes(contents)
