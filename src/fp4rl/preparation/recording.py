"""A file of the BF16 model's last hidden states, from which its log-probs follow without the model."""

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fp4rl.errors import UsageError
from fp4rl.learner import Recording
from fp4rl.models import Decoder
from fp4rl.preparation.layerwise import pass_by_layer
from fp4rl.response import Response

_DIGEST_BYTES = hashlib.sha256().digest_size


def record(path: Path, model: Decoder, responses: Sequence[Response]) -> Iterator[int]:
    """Writes BF16 rows, one for each token, and then their SHA-256. Yields how many responses are done."""
    digest = hashlib.sha256()
    done = 0
    with path.open("wb") as file:
        for batch, hidden in pass_by_layer(model, responses):
            rows = torch.cat([hidden[part.start :][: part.length] for part in batch.layout.continuations])
            stored = rows.view(torch.int16).cpu().numpy().tobytes()
            digest.update(stored)
            file.write(stored)
            done += len(batch.responses)
            yield done
        file.write(digest.digest())
        file.flush()
        os.fsync(file.fileno())


def open_recording(path: Path, model: Decoder, responses: Sequence[Response]) -> Recording:
    """It serves these very response objects. `model` lends its head."""
    starts = [0, *itertools.accumulate(map(len, responses))]
    width = model.config.width
    damaged = UsageError(f"{path} is missing or damaged. Delete {path.parent} to start again.")
    if not path.is_file() or path.stat().st_size != 2 * width * starts[-1] + _DIGEST_BYTES:
        raise damaged
    stored = np.memmap(path, np.uint8, "r")
    if hashlib.sha256(stored[:-_DIGEST_BYTES].data).digest() != bytes(stored[-_DIGEST_BYTES:]):
        raise damaged
    rows = stored[:-_DIGEST_BYTES].view(np.int16).reshape(-1, width)
    places = {id(response): start for response, start in zip(responses, starts, strict=False)}

    def states(response: Response) -> Tensor:
        return torch.tensor(rows[places[id(response)] :][: len(response)]).view(torch.bfloat16)

    return Recording(model, states)
