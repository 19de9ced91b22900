"""The learner's side of a gap, for a file that only an outside sampler has written."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp4rl.chat import Tokenizer
from fp4rl.diagnostics.export_gap import Rescored
from fp4rl.diagnostics.logprob_files import field_names, file_rows, read_rollout
from fp4rl.diagnostics.served import load_export, rounds_only_weights, ways_to_serve, weights_alone
from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.models import Decoder, ModelConfig, Source, load_model
from fp4rl.models.settings import TrainedModelSettings
from fp4rl.recipes import Recipe
from fp4rl.response import Response
from fp4rl.tasks.data.cells import lookup

Row = dict[str, Any]
_ROWS_AT_ONCE = 64


def _places(listed: Sequence[Any], ids: Sequence[Any]) -> list[int]:
    """The earliest places at which `listed` occurs within `ids`, in order."""
    rest = iter(enumerate(ids))
    return [next((place for place, token in rest if token == wanted), -1) for wanted in listed]


def _from_llama_cpp(reply: Row, tokenizer: Tokenizer) -> Row:
    """It lists no log-prob for a token that ends inside a character, so those are masked."""
    entries = reply.get("completion_probabilities")
    ids = reply.get("tokens")
    prompt = reply.get("prompt")
    is_whole = isinstance(entries, list) and all(isinstance(e, dict) and "logprob" in e for e in entries)
    if not (is_whole and entries and isinstance(ids, list) and isinstance(prompt, str)):
        raise UsageError(
            'it has no log-probs. Ask llama-server for "n_probs": 1, without post_sampling_probs'
        )
    listed = [entry.get("id") for entry in entries]
    earliest = _places(listed, ids)
    latest = _places(listed[::-1], ids[::-1])[::-1]
    if -1 in earliest:
        raise UsageError(
            'its tokens are not those of its log-probs. Ask llama-server for "return_tokens": true'
        )
    (prompt_ids,) = tokenizer.encode([prompt])
    if len(prompt_ids) != reply["tokens_evaluated"]:
        raise UsageError(
            f"its prompt has {len(prompt_ids)} tokens for this model, but had {reply['tokens_evaluated']} for "
            "llama-server. Name the model that was exported"
        )
    known = {
        first: entry["logprob"]
        for entry, first, from_end in zip(entries, earliest, latest, strict=True)
        if first == len(ids) - 1 - from_end
    }
    return {
        "prompt_ids": list(prompt_ids),
        "token_ids": ids,
        "sampler_logprobs": [known.get(place, 0) for place in range(len(ids))],
        "mask": [place in known for place in range(len(ids))],
    }


def _ids(row: Row, names: tuple[str, ...], config: ModelConfig) -> list[int]:
    ids = next((value for _, value in lookup(row, names)), None)
    if not (
        isinstance(ids, list) and ids and all(type(i) is int and 0 <= i < config.vocabulary for i in ids)
    ):
        raise UsageError(
            f"{names[0]} is {ids!r:.60}, but --model needs a list of ids below {config.vocabulary}"
        )
    return ids


def _response(row: Row, names: Mapping[str, tuple[str, ...]], config: ModelConfig) -> Response:
    prompt = _ids(row, names["prompt_ids"], config)
    ids = _ids(row, names["token_ids"], config)
    length = len(prompt) + len(ids)
    if length > config.max_positions:
        raise UsageError(f"it has {length} tokens, but the model has {config.max_positions} positions")
    return Response(tuple(prompt), np.array(ids))


def unscored_rows(
    path: Path, fields: Sequence[str], tokenizer: Tokenizer, config: ModelConfig
) -> Iterator[tuple[Row, Response]]:
    """A row is a reply of llama-server's /completion, or has the fields of any other file, and prompt_ids."""
    names = field_names(fields)
    for number, row in file_rows(path):
        try:
            row = _from_llama_cpp(row, tokenizer) if "tokens_evaluated" in row else row
            response = _response(row, names, config)
            # Any other fault of the row shows now, before the model is loaded.
            read_rollout(number, row | {"learner_logprobs": [-1] * len(response)}, names)
        except UsageError as error:
            raise UsageError(f"{path}, row {number}: {error}.") from None
        yield row, response


def write_scored(out: Path, rows: Sequence[tuple[Row, Response]], model: Decoder, temperature: float) -> None:
    """As JSONL, with the model's log-probs as learner_logprobs."""
    learner = Learner(model, temperature)
    with out.open("w", encoding="utf-8") as file:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            batch = rows[start : start + _ROWS_AT_ONCE]
            scores = learner.run([response for _, response in batch]).logprobs.tolist()
            for (row, response), scored in zip(batch, scores, strict=True):
                print(json.dumps(row | {"learner_logprobs": scored[: len(response)]}, default=str), file=file)


class Scored(NamedTuple):
    path: Path
    """The file with the learner's log-probs."""
    recipe: Recipe
    rescored: list[Rescored]


def score_as_trained_and_served(
    out: Path,
    rows: Sequence[tuple[Row, Response]],
    settings: TrainedModelSettings,
    temperature: float,
    export: Source | None = None,
) -> Scored:
    """Writes `out`, and beside it a copy for each way in which engines serve the model. Holds one model at a time."""
    source = settings.origin()
    model = settings.load_frozen(source)
    write_scored(out, rows, model, temperature)
    recipe = model.recipe
    device, backend = model.device, model.backend
    computes = "W4A16" if model.has_nvfp4_weights else "BF16"
    is_served_as_trained = rounds_only_weights(model)
    del model

    if is_served_as_trained:
        rescored = [Rescored(computes, out)]
    else:
        path = out.with_suffix(".weights-alone.jsonl")
        model = load_model(source, weights_alone(recipe), device, backend, False, settings.weights)
        write_scored(path, rows, model, temperature)
        del model
        rescored = [Rescored(computes, path)]
    if export is not None:
        for way in ways_to_serve(export):
            path = out.with_suffix(f".{way}.jsonl")
            write_scored(path, rows, load_export(export, way, device, backend, settings.weights), temperature)
            rescored.append(Rescored(way, path, of_export=True))
    return Scored(out, recipe, rescored)
