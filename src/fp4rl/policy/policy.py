"""Policy: sample, forward_backward and optim_step, on one set of weights."""

import contextlib
import dataclasses
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp4rl.backends.layout import to_device
from fp4rl.errors import Fp4rlError, UsageError, require, require_setting
from fp4rl.learner import Learner, LossFunction, Scores, Teacher
from fp4rl.objectives.triage import GateCalibration
from fp4rl.policy.batch import Batch, checked_advantages
from fp4rl.policy.checkpoints import read_training_state, tokenizer_of, write_checkpoint, write_model
from fp4rl.policy.inputs import PromptLike, checked_responses, common_temperature, encode_prompts
from fp4rl.policy.loading import Models, chosen_settings, load_named_models
from fp4rl.policy.objective import CROSS_ENTROPY, Objective, TokenLoss, default_loss, first_pass_metrics
from fp4rl.policy.optimizer import Optimizer
from fp4rl.policy.ranks.rollouts import generate_on_all_ranks, pooled_scores
from fp4rl.policy.settings import PolicySettings, changed_settings
from fp4rl.policy.static_scales import StaticScales
from fp4rl.publishing import require_unused
from fp4rl.response import Response
from fp4rl.runs.progress import Progress, read_progress
from fp4rl.sampler import Request, Sampler, Sampling, group_requests
from fp4rl.sampler.stops import stop_texts


class NotFiniteError(Fp4rlError):
    """optim_step() has dropped the gradients, and left the weights as they were."""

    def __init__(self, loss: float, grad_norm: float) -> None:
        super().__init__(
            f"the loss is {loss:.3g} and its gradient's norm {grad_norm:.3g}, so the weights stay as they were. "
            "Check the loss, or lower the learning rate."
        )
        self.grad_norm = grad_norm


class Policy:
    """A model under training. It owns the weights, any adapter, the optimizer and their version.

    `model` is a folder or a hub id. The keywords are the fields of PolicySettings, such as `recipe` and
    `lora_rank`. `resume` is a folder that save(folder, optimizer=True) wrote for a policy made in the same way.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Models | None = None,
        settings: PolicySettings | None = None,
        *,
        resume: str | os.PathLike[str] | None = None,
        **changes: Any,
    ) -> None:
        require(isinstance(resume, str | os.PathLike | None), "resume", resume, "be a saved policy's folder")
        checkpoint = None if resume is None else Path(resume).expanduser()
        if model is not None and not isinstance(model, Models):
            changes["model"] = model
        settings = changed_settings(settings or PolicySettings(), changes)
        self._loss = default_loss(settings)
        if isinstance(model, Models):
            models = model
        else:
            has_length = settings.reduction != "constant" or settings.reduction_length
            require_setting(settings, "reduction", has_length, "come with reduction_length, the length limit")
            settings = chosen_settings(settings, checkpoint)
            models = load_named_models(settings, checkpoint)
        self.settings = settings
        for field, given in (("teacher", models.teacher), ("kl_weight", models.reference)):
            matches = bool(getattr(settings, field)) == (given is not None)
            require_setting(settings, field, matches, "match the models that the policy is given")

        self.masters = models.masters
        self.model = self.masters.model
        self.sampler_model = self.masters.sampler_model
        self.world = self.masters.world
        self.tokenizer = models.tokenizer
        self.stop_ids = models.tokenizer.stop_ids if models.tokenizer else ()
        self.teacher = models.teacher
        self.sampler = self._new_sampler()
        self.learner = self._new_learner()
        self.reference: Learner | None = None
        if models.reference is not None:
            self.reference = Learner(models.reference, micro_batch_tokens=settings.micro_batch_tokens)
        self.optimizer = Optimizer(self.masters.parameters, settings)
        self.calibration = GateCalibration()
        self.scales: StaticScales | None = None
        if settings.static_scales:
            self.scales = StaticScales(self.model, self.world, models.reference)

        self.version = 0
        """How often the sampler has been given new weights. Each response carries it as `weight_version`."""
        self._drawn = Counter[tuple[int, ...]]()
        """How many responses each prompt has had from this version, without a seed."""
        self._pending_loss: Tensor | None = None
        """This rank's part of the losses whose gradients await optim_step()."""
        if checkpoint is not None:
            progress = read_progress(checkpoint)
            read_training_state(checkpoint, progress, self)
            self.version = progress.step

    def _new_sampler(self) -> Sampler:
        settings = self.settings
        routes_can_differ = not settings.exact or self.sampler_model is not self.model
        return Sampler(
            self.sampler_model,
            settings.max_batch,
            settings.cache_tokens,
            record_routes=routes_can_differ or settings.routing_replay,
            top_tokens=settings.centering_tokens if settings.correction == "score-centering" else 0,
            speculate=settings.speculate,
        )

    def _new_learner(self) -> Learner:
        learner = Learner(
            self.model,
            micro_batch_tokens=self.settings.micro_batch_tokens,
            recompute=self.settings.recompute,
            replay_routes=self.settings.routing_replay,
        )
        learner.retries = not self.world.is_distributed
        learner.gradient_bytes = self.masters.gradient_bytes
        return learner

    # Sampling

    def sample(
        self,
        prompts: Iterable[PromptLike],
        n: int = 1,
        max_new_tokens: int = 512,
        temperature: float = 1.0,
        seed: int | None = None,
        *,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: str | Sequence[str] = (),
        chat_template: bool = True,
        template_options: Mapping[str, Any] | None = None,
    ) -> list[Response]:
        """`n` responses for each prompt in turn. A prompt is a user's message, a chat, or a list of ids.

        The same `seed` gives the same responses from the same weights. Without one, each call gives new ones.
        """
        encoded = encode_prompts(prompts, self.tokenizer, chat_template, template_options)
        sampling = self.sampling(max_new_tokens, temperature, stop, top_p, top_k)
        requests = self.requests(encoded, n, seed)
        self._start_scales(encoded)
        return self.labelled(self.generate(requests, sampling, n), sampling)

    def sampling(
        self,
        max_new_tokens: int,
        temperature: float,
        stop: str | Sequence[str] = (),
        top_p: float = 1.0,
        top_k: int = 0,
    ) -> Sampling:
        require(type(top_k) is int, "top_k", top_k, "be a whole number")
        require(isinstance(top_p, int | float | np.floating), "top_p", top_p, "be a number")
        require(type(max_new_tokens) is int, "max_new_tokens", max_new_tokens, "be a whole number")
        texts = [stop] if isinstance(stop, str) else stop
        require(
            all(isinstance(text, str) and text for text in texts), "stop", stop, "be texts that are not empty"
        )
        stops = stop_texts(texts, tokenizer_of(self)) if texts else None
        return Sampling(max_new_tokens, self.stop_ids, temperature, top_p, top_k, stops)

    def requests(self, prompts: Sequence[tuple[int, ...]], n: int, seed: int | None = None) -> list[Request]:
        require(type(n) is int and n >= 1, "n", n, "be a whole number, at least 1")
        if seed is None:
            return group_requests(prompts, n, self.settings.seed, self.version + 1, self._drawn)
        require(isinstance(seed, int | np.integer), "seed", seed, "be a whole number")
        return group_requests(prompts, n, self.settings.seed, seed)

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        group_size: int,
        progress: Callable[[int], None] | None = None,
    ) -> list[Response]:
        """As Sampler.generate(). Each rank samples whole groups, and gets everyone's tokens."""
        return generate_on_all_ranks(self.sampler, self.world, requests, sampling, group_size, progress)

    def labelled(self, responses: Sequence[Response], sampling: Sampling) -> list[Response]:
        """The sampler's responses with their text, and with what forward_backward() must know of their making."""
        if self.tokenizer is None:
            texts = [""] * len(responses)
        else:
            texts = self.tokenizer.response_texts([response.token_ids.tolist() for response in responses])
        # A greedy response has the log-probs of temperature 1.
        temperature = sampling.temperature or 1.0
        return [
            dataclasses.replace(response, text=text, temperature=temperature, weight_version=self.version)
            for response, text in zip(responses, texts, strict=True)
        ]

    def _start_scales(self, prompts: Sequence[tuple[int, ...]]) -> None:
        if self.scales is not None:
            self.scales.start(prompts)

    # Learning

    def score(self, responses: Iterable[Response]) -> list[NDArray[np.float32]]:
        """Each response's log-probs under the present weights, laid out like its `sampler_logprobs`."""
        responses = checked_responses(responses, self.model.config)
        self._require_cuts_to_hold(responses)
        self._start_scales([response.prompt_ids for response in responses])
        results = [np.zeros(len(response), np.float32) for response in responses]
        for temperature in {response.temperature for response in responses}:
            rows = [row for row, response in enumerate(responses) if response.temperature == temperature]
            self.learner.temperature = temperature
            scores = self.learner.run([_without_top_tokens(responses[row]) for row in rows])
            for row, logprobs in zip(rows, scores.logprobs.cpu().numpy(), strict=True):
                results[row][responses[row].sampled] = logprobs[: responses[row].sampled_count]
        return results

    def forward_backward(
        self,
        responses: Iterable[Response] | Batch,
        advantages: Any = None,
        loss: str | TokenLoss | None = None,
        *,
        share: range | None = None,
    ) -> dict[str, Any]:
        """Add the gradient of the responses' mean loss to those that await optim_step(), and return metrics.

        `loss` is a loss's or a correction's name, in place of the settings' own, "cross_entropy", or a function of
        triage_loss's four arguments that returns each token's loss.

        For several updates from one rollout, give the same Batch with one `share` of its rows after another. The
        first call scores and reports all rows. The later ones clip their ratios to it, and return the loss alone.
        """
        loss = self._loss if loss is None else loss
        batch = responses if isinstance(responses, Batch) else self._new_batch(responses, advantages, loss)
        everything = range(len(batch))
        objective = Objective(loss, self.settings, batch, everything if share is None else share)
        temperature = common_temperature(batch.responses)
        self._require_cuts_to_hold(batch.responses, is_later_update=batch.old_logprobs is not None)
        self._start_scales([response.prompt_ids for response in batch.responses])
        if batch.old_logprobs is not None:
            scores = self._differentiate(objective, objective.share, temperature)
            return {"loss": self._on_all_ranks(scores.loss)}

        if self.reference is not None:
            batch.reference_logprobs = self._reference_logprobs(self.reference, batch, temperature)
        if self.settings.calibrate_gate:
            batch.ramp = self.calibration.ramp(self.settings.calibrate_gate)
        scores = pooled_scores(self._differentiate(objective, everything, temperature), batch, self.world)
        batch.old_logprobs = scores.logprobs
        if self.settings.calibrate_gate and batch.is_from_sampler.all():
            self.calibration = self.calibration.observed(batch.scored_tokens(), self.settings.calibrate_gate)
        return {"loss": self._on_all_ranks(scores.loss)} | first_pass_metrics(objective, scores)

    def _require_cuts_to_hold(self, responses: Sequence[Response], is_later_update: bool = False) -> None:
        """A cut-off is a logit, so it means the same tokens only to the model that sampled them."""
        for index, response in enumerate(responses):
            if response.cutoffs is None:
                continue
            if obstacle := self.settings.obstacle_to_cuts():
                fault = f"the policy has {obstacle}"
            elif is_later_update or response.weight_version != self.version:
                fault = "the weights have changed since, so its cut does not hold"
            else:
                continue
            raise UsageError(
                f"response {index} was sampled with top_p or top_k, but {fault}. Sample without them, or give "
                "Response(prompt_ids, token_ids), which is scored over the whole vocabulary."
            )

    def _reference_logprobs(self, reference: Learner, batch: Batch, temperature: float) -> Tensor:
        own = batch.own(range(len(batch)))
        uncut = [dataclasses.replace(_without_top_tokens(batch.responses[row]), cutoffs=None) for row in own]
        reference.temperature = temperature
        scores = reference.run(uncut)
        cut = [place for place, row in enumerate(own) if batch.responses[row].cutoffs is not None]
        if cut:
            # The KL compares the two whole distributions, so the reference gains what the cut gave the learner.
            self.learner.temperature = temperature
            whole = self.learner.run([uncut[place] for place in cut]).logprobs
            longest = whole.shape[1]
            kept = batch.sampler_logprobs[[own[place] for place in cut], :longest]
            scores.logprobs[cut, :longest] = scores.logprobs[cut, :longest] - whole + kept
        return pooled_scores(scores, batch, self.world).logprobs

    def _new_batch(self, responses: Iterable[Response], advantages: Any, loss: str | TokenLoss) -> Batch:
        responses = checked_responses(responses, self.model.config)
        if advantages is None:
            rule = f"hold a number for each response, unless the loss is {CROSS_ENTROPY!r} or a function"
            require(loss == CROSS_ENTROPY or callable(loss), "advantages", advantages, rule)
            advantages = torch.ones(len(responses))
        return Batch(responses, checked_advantages(advantages, len(responses)), self.model.device)

    def _differentiate(self, objective: Objective, scored: range, temperature: float) -> Scores:
        """This rank's part of the rows in `scored`."""
        batch = objective.batch
        own = batch.own(scored)
        responses = [batch.responses[row] for row in own]
        if not objective.reads_top_tokens:
            responses = [_without_top_tokens(response) for response in responses]
        rows = to_device(torch.tensor(own, dtype=torch.int64), self.model.device)
        teacher = None
        if self.teacher is not None:
            teacher = Teacher(
                self.teacher,
                self.settings.teacher_kl,
                lambda indices, divergence: objective.teacher_part(rows[indices], divergence),
            )

        def entropy_loss(indices: Tensor, entropy: Tensor) -> Tensor:
            return objective.entropy_part(rows[indices], entropy)

        return self.accumulate(
            responses,
            lambda indices, logprobs: objective.part(rows[indices], logprobs),
            temperature,
            [objective.has_gradient(row) for row in own],
            teacher,
            entropy_loss if self.settings.entropy_weight else None,
        )

    def accumulate(
        self,
        responses: Sequence[Response],
        loss: LossFunction,
        temperature: float,
        learns: Sequence[bool] | None = None,
        teacher: Teacher | None = None,
        entropy_loss: LossFunction | None = None,
    ) -> Scores:
        """forward_backward() for a caller with masks and denominators of its own. Each rank gives its own responses."""
        earlier_loss = self._pending_loss
        if earlier_loss is not None and self.world.is_distributed:
            raise UsageError("on several ranks, each forward_backward() needs an optim_step() of its own.")
        self.learner.temperature = temperature
        observing = contextlib.nullcontext() if self.scales is None else self.scales.observing()
        try:
            with self.masters.accumulating(), observing:
                scores = self.learner.run(responses, loss, learns, teacher, entropy_loss)
        except BaseException as error:
            # Some micro-batches may have added to the gradients, and cannot be taken out again.
            self.discard_gradients()
            if earlier_loss is not None:
                error.add_note("The gradients of the calls since the last optim_step() were dropped too.")
            raise
        self._pending_loss = scores.loss if earlier_loss is None else earlier_loss + scores.loss
        return scores

    def _on_all_ranks(self, own_loss: Tensor) -> float:
        return float(self.world.sum(own_loss.view(1).clone(), "control"))

    def optim_step(self, lr: float, *, sync: bool = True) -> dict[str, Any]:
        """Apply the gradients, and quantize the new weights for learner and sampler. Returns metrics.

        Raises NotFiniteError rather than spoil the weights. Without `sync`, the caller must call sync() itself.
        """
        require(
            isinstance(lr, int | float | np.floating) and 0 <= lr < math.inf,
            "lr",
            lr,
            "be a number, at least 0",
        )
        if self._pending_loss is None:
            raise UsageError("optim_step() has no gradients to apply. Call forward_backward() first.")
        metrics = {"grad_norm": 0.0}
        try:
            norm = self.masters.gradient_norm()
            # It is None if no response had a gradient. Adam's momentum must not move the weights then.
            if norm is not None:
                loss = self._on_all_ranks(self._pending_loss)
                metrics["grad_norm"] = float(norm)
                if not (math.isfinite(loss) and math.isfinite(metrics["grad_norm"])):
                    raise NotFiniteError(loss, metrics["grad_norm"])
                self.optimizer.step(norm, float(lr))
        finally:
            self.discard_gradients()
        if sync:
            metrics |= self.sync()
        return metrics

    def discard_gradients(self) -> None:
        self.optimizer.discard_gradients()
        self._pending_loss = None

    def sync(self) -> dict[str, Any]:
        """Quantize the master weights in place, which starts a new version."""
        metrics = {"codes_changed_share": float(self.masters.sync())}
        if self.scales is not None:
            metrics |= self.scales.advance()
        self.version += 1
        self._drawn.clear()
        return metrics

    # Files

    def save(self, folder: str | os.PathLike[str], optimizer: bool = False) -> None:
        """Write the model, or its adapter, to a new folder that --model takes.

        With `optimizer`, the folder also has the optimizer's state and the version, for `resume`.
        """
        path = Path(folder).expanduser().resolve()
        self.world.each(lambda: require_unused(path, "folder"))
        if optimizer:
            write_checkpoint(path, Progress(self.version), self)
        else:
            write_model(path, self)
        self.world.wait()


def _without_top_tokens(response: Response) -> Response:
    """The learner would score them too."""
    if response.top_ids is None:
        return response
    return dataclasses.replace(response, top_ids=None, top_logprobs=None)
