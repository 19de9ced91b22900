"""Finding, checking and loading the model that --teacher names."""

from fp4rl.backends import get_backend
from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.models import Decoder, Source, load_model, locate
from fp4rl.train.config import TrainConfig


def find_teacher(name: str, student: Tokenizer, weights: bool = True) -> Source:
    """A teacher with another vocabulary is refused before its weights are fetched."""
    try:
        folder = locate(name, weights=False).files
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
    return locate(name, weights=weights)


def load_teacher(source: Source, config: TrainConfig) -> Decoder:
    """In BF16, and outside exact mode: nothing samples from it, so it has no gap to close."""
    device, _ = config.hardware()
    return load_model(source, "bf16", device, get_backend(config.backend, device, exact=False), False)
