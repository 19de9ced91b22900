"""vLLM's rollouts beside ours. Its engines start together once we have left the card, and are timed in turn."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fp4rl.backends.memory import free_bytes
from fp4rl.errors import Fp4rlError
from fp4rl.experiments.bench.arms import cached_values_per_token, random_prompts, state_values_per_sequence
from fp4rl.experiments.bench.session import Session, Workload
from fp4rl.experiments.bench.timing import check, release_memory, watching_gpu
from fp4rl.experiments.bench.vllm_variants import VARIANTS, VariantName, engine_arguments, engine_environment
from fp4rl.models import ModelConfig
from fp4rl.processes.tree import kill_tree

_ENGINE = Path(__file__).with_name("vllm_engine.py")
_GIB = 1 << 30
# An engine's CUDA context, graphs and activations, and the logits of all drafts.
_WORKING_BYTES = 6 * _GIB
# Its responses have other lengths than ours, and with drafts they advance unevenly.
_CACHE_MARGIN = 1.25
# It allots its cache in blocks, which have up to this many tokens.
_BLOCK_TOKENS = 128
_WARM_UP_TOKENS = 256
_LIMIT_MULTIPLE = 1024
_SECONDS_TO_LEAVE_THE_CARD = 30


class Rollout(NamedTuple):
    """One of ours, with an entry for each response."""

    prompts: Sequence[tuple[int, ...]]
    lengths: Sequence[int]


class PeerWork(NamedTuple):
    folder: Path
    shape: ModelConfig
    has_weights: bool
    rollouts: Sequence[Rollout]
    warm_up_prompts: Sequence[Sequence[int]]
    max_new_tokens: int
    stop_ids: Sequence[int] = ()

    @property
    def longest_sequence(self) -> int:
        """Rounded up, since vLLM compiles anew for each such limit."""
        prompts = [
            *self.warm_up_prompts,
            *(prompt for rollout in self.rollouts for prompt in rollout.prompts),
        ]
        longest = max(map(len, prompts)) + self.max_new_tokens
        return min(longest + -longest % _LIMIT_MULTIPLE, self.shape.max_positions)


def work_ratios(ours: Sequence[int], theirs: Sequence[int]) -> list[float]:
    """Our work over theirs: in decoding steps, in tokens, and in cached tokens read.

    A rollout's time is a weighted sum of the three, so their time for our work lies between its products with these.
    """
    steps = max(ours) / max(theirs)
    tokens = sum(ours) / sum(theirs)
    reads = sum(length**2 for length in ours) / sum(length**2 for length in theirs)
    return [steps, tokens, reads]


def peak_cached_tokens(rollout: Rollout) -> int:
    """If all responses advance in step, the cache is fullest just as one of them ends."""
    longest_first = sorted(rollout.lengths, reverse=True)
    own = max(running * length for running, length in enumerate(longest_first, 1))
    shared = sum(map(len, set(rollout.prompts)))
    return own + shared + _BLOCK_TOKENS * len(rollout.lengths)


class _Engine:
    def __init__(self, session: Session, name: VariantName, work: PeerWork, cache_bytes: int) -> None:
        """Returns at once, while the engine starts."""
        self.name = name
        self.work = work
        self.device = session.device
        self.started = time.monotonic()
        has_random_routers = work.shape.experts is not None and not work.has_weights
        self.process = subprocess.Popen(
            [sys.executable, "-P", _ENGINE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=engine_environment(name, session.device, has_random_routers),
            start_new_session=True,
        )
        arguments = engine_arguments(name, session.device) | {
            "model": str(work.folder),
            "load_format": "auto" if work.has_weights else "dummy",
            "max_model_len": work.longest_sequence,
            "max_num_seqs": len(work.warm_up_prompts),
            "kv_cache_memory_bytes": cache_bytes,
        }
        self._send(arguments)

    def _send(self, message: dict[str, Any]) -> None:
        assert self.process.stdin is not None
        # If it has died, its missing reply says so.
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(message), file=self.process.stdin, flush=True)

    def _receive(self) -> dict[str, Any]:
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        if not line:
            raise Fp4rlError("its engine ended without an answer. Its own messages are above.")
        return dict(json.loads(line))

    def begin_warm_up(self) -> None:
        """The responses end one after another, so that it meets the kernels of every batch size."""
        prompts = self.work.warm_up_prompts
        longest = min(_WARM_UP_TOKENS, self.work.max_new_tokens)
        limits = [max(longest * place // len(prompts), 1) for place in range(1, len(prompts) + 1)]
        self._send({"prompts": prompts, "limits": limits, "stop_ids": []})

    def end_warm_up(self) -> str:
        """Returns vLLM's version."""
        return str(self._receive()["version"])

    def _time(self, rollout: Rollout) -> dict[str, Any]:
        # Without drafts its time depends on the lengths alone, so it is given ours. With drafts it must end where the
        # model does: text that is forced beyond its end falls into loops, which drafts predict.
        ends_freely = VARIANTS[self.name].speculation is not None
        limits = [self.work.max_new_tokens] * len(rollout.lengths) if ends_freely else list(rollout.lengths)
        stop_ids = self.work.stop_ids if ends_freely else []
        with watching_gpu(self.device) as busy_shares:
            self._send({"prompts": rollout.prompts, "limits": limits, "stop_ids": stop_ids})
            reply = self._receive()
        lengths = reply["lengths"]
        check(ends_freely or lengths == limits, "vLLM's responses have other lengths than it was given")
        check(reply["logprob_counts"] == lengths, "vLLM did not return a log-prob for each token")
        ratios = work_ratios(rollout.lengths, lengths)
        return {
            "seconds": reply["seconds"] * min(ratios),
            "seconds_at_most": reply["seconds"] * max(ratios),
            "measured_seconds": reply["seconds"],
            "tokens": sum(lengths),
            "longest_response": max(lengths),
            "tokens_per_pass": sum(lengths) / (sum(lengths) - reply["accepted_drafts"]),
            "preemptions": reply["preemptions"],
        } | ({"gpu_busy_share": statistics.mean(busy_shares)} if busy_shares else {})

    def measure(self) -> dict[str, Any]:
        """Medians over the rollouts. `seconds` is the least that our work would take it."""
        runs = [self._time(rollout) for rollout in self.work.rollouts]
        medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        spread = (max(run["seconds"] for run in runs) - min(run["seconds"] for run in runs)) / medians[
            "seconds"
        ]
        return medians | {
            "spread": spread,
            "runs": len(runs),
            "preemptions": sum(run["preemptions"] for run in runs),
        }

    def close(self) -> None:
        kill_tree(self.process.pid)
        self.process.communicate()


def _waves(
    session: Session, names: Sequence[VariantName], work: PeerWork
) -> Iterator[tuple[Sequence[VariantName], int]]:
    """As many variants at a time as fit on the card, and the bytes of each one's cache."""
    shape = work.shape
    value_bytes = 1 if session.device.type == "cuda" else 2
    token_bytes = cached_values_per_token(shape) * value_bytes
    # The embedding and the head stay in BF16.
    fixed = shape.matrix_weights * value_bytes + 2 * shape.vocabulary * shape.width + _WORKING_BYTES
    sequences = len(work.warm_up_prompts) + 1
    # In FP32, and twice: vLLM keeps a prompt's state too, and pads states to its pages.
    states = sequences * 2 * 4 * state_values_per_sequence(shape)
    needed = int(_CACHE_MARGIN * max(map(peak_cached_tokens, work.rollouts)) * token_bytes) + states
    most = sequences * (work.longest_sequence + 2 * _BLOCK_TOKENS) * token_bytes + 2 * states
    free = free_bytes(session.device)
    together = max(free // (fixed + needed), 1)
    for first in range(0, len(names), together):
        wave = names[first : first + together]
        share = free // len(wave) - fixed
        yield wave, min(max(share, needed), most)


@contextlib.contextmanager
def _started(
    session: Session, names: Sequence[VariantName], work: PeerWork, cache_bytes: int
) -> Iterator[list[_Engine]]:
    free_before = free_bytes(session.device)
    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(contextlib.closing(_Engine(session, name, work, cache_bytes)))
            for name in names
        ]
        for engine in engines:
            engine.begin_warm_up()
        yield engines
    # The driver takes a moment to free what a killed process held, and whatever comes next sizes itself by that.
    deadline = time.monotonic() + _SECONDS_TO_LEAVE_THE_CARD
    while free_bytes(session.device) < free_before - _GIB and time.monotonic() < deadline:
        time.sleep(0.1)


def _describe(result: dict[str, Any]) -> str:
    line = (
        f"{result['name']}: {result['measured_seconds']:.4g} s for {result['tokens']:,.0f} tokens, "
        f"the longest response {result['longest_response']:,.0f}, {result['tokens_per_pass']:.2f} tokens a pass"
    )
    if result["seconds"] != result["seconds_at_most"]:
        line += f"; {result['seconds']:.4g} to {result['seconds_at_most']:.4g} s for our lengths"
    if "gpu_busy_share" in result:
        line += f"; the GPU was busy for {result['gpu_busy_share']:.0%} of the time"
    if result["preemptions"]:
        line += f". Its cache ran out {result['preemptions']} times, which slowed it: run this variant alone"
    return line


def _time_wave(session: Session, engines: Sequence[_Engine]) -> Iterator[dict[str, Any]]:
    """A variant that fails is reported with its error, and the others are still timed."""
    results: dict[_Engine, dict[str, Any]] = {
        engine: {"name": f"vLLM, {VARIANTS[engine.name].description}", "variant": engine.name}
        for engine in engines
    }

    @contextlib.contextmanager
    def noting_failure(result: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except Fp4rlError as error:
            result["error"] = str(error)
            session.notify(f"{result['name']} failed: {error}")

    for engine, result in results.items():
        with noting_failure(result):
            result["version"] = engine.end_warm_up()
            session.notify(f"{result['name']}: ready after {time.monotonic() - engine.started:.0f} s")
    for engine, result in results.items():
        if "error" not in result:
            with noting_failure(result):
                result |= engine.measure()
                session.notify(_describe(result))
        yield result


def beside_peer(session: Session, our_seconds: float, work: PeerWork) -> dict[str, Any]:
    """A row's entries: each variant under `peers`, and our speed against the fastest. None of ours may be loaded."""
    release_memory()
    names = [name for name in session.peer_variants if work.has_weights or not VARIANTS[name].speculation]
    peers: list[dict[str, Any]] = []
    for wave, cache_bytes in _waves(session, names, work):
        session.notify(
            f"Starting vLLM as {', '.join(wave)}, each with a cache of {cache_bytes / _GIB:.3g} GiB"
        )
        with _started(session, wave, work, cache_bytes) as engines:
            peers += _time_wave(session, engines)
    timed = [peer for peer in peers if "error" not in peer]
    for peer in timed:
        peer["value"] = peer["seconds"] / our_seconds
    return {"peers": peers, "against_peer": min((peer["value"] for peer in timed), default=None)}


def _as_published(shape: ModelConfig) -> dict[str, Any]:
    """vLLM 0.26 knows Qwen3.5 only as the text model of a larger one."""
    text = dict(shape.source)
    if not text["model_type"].endswith("_text"):
        return text
    architecture = text.pop("architectures")[0].replace("ForCausalLM", "ForConditionalGeneration")
    return {
        "model_type": text["model_type"].removesuffix("_text"),
        "architectures": [architecture],
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
        "text_config": text,
    }


def beside_peer_on_random_weights(
    session: Session, our_seconds: float, shape: ModelConfig, work: Workload
) -> dict[str, Any]:
    """Empty without --peer."""
    if not session.peer_variants:
        return {}

    def prompts(seed: int) -> list[tuple[int, ...]]:
        return [prompt for prompt in random_prompts(shape, work, seed) for _ in range(work.group_size)]

    lengths = [work.new_tokens] * (work.prompts * work.group_size)
    rollouts = [Rollout(prompts(seed), lengths) for seed in session.seeds]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(_as_published(shape)))
        return beside_peer(
            session, our_seconds, PeerWork(folder, shape, False, rollouts, prompts(0), work.new_tokens)
        )
