"""Finding, checking and loading the model that --teacher names."""

from pathlib import Path

from fp4rl.backends import get_backend
from fp4rl.errors import UsageError
from fp4rl.models import Decoder, Tokenizer, find_model, load_model
from fp4rl.train.config import OWN_MASTERS, TrainConfig
from fp4rl.train.state.masters import MasterWeights


def find_teacher(name: str, student: Tokenizer, weights: bool = True) -> Path:
    """A teacher with another vocabulary is refused before its weights are fetched."""
    try:
        folder = find_model(name, weights=False)
    except UsageError as error:
        raise UsageError(str(error).replace("model is", "teacher is", 1)) from None
    ours, theirs = student.inner.get_vocab(), Tokenizer.load(folder).inner.get_vocab()
    if differing := set(ours.items()) ^ set(theirs.items()):
        token = min(differing, key=lambda entry: entry[::-1])[0]
        raise UsageError(
            f"teacher is {name!r}, but its vocabulary ({len(theirs):,} tokens) is not the model's ({len(ours):,}): "
            f"{token!r} has the id {theirs.get(token)} there and {ours.get(token)} here. Use a teacher with the "
            "same tokenizer."
        )
    return find_model(name, weights)


def load_teacher(folder: Path, config: TrainConfig) -> Decoder:
    """In BF16, and outside exact mode: nothing samples from it, so it has no gap to close."""
    device, _ = config.hardware()
    return load_model(folder, "bf16", device, get_backend(config.backend, device, exact=False), False)


def teacher_of(config: TrainConfig, folder: Path | None, masters: MasterWeights) -> Decoder | None:
    if config.teacher == OWN_MASTERS:
        return masters.in_bf16()
    return None if folder is None else load_teacher(folder, config)
