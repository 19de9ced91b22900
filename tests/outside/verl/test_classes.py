"""The engine, the rollout and the dispatcher in one process, without Ray. This also runs on a GPU."""

import asyncio
import copy
import functools
import json
import random

import pytest
import torch
import torch.distributed as dist
from tensordict import NonTensorStack, TensorDict
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine import EngineRegistry
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import response_from_nested

from fp4rl.chat import Tokenizer
from fp4rl.errors import Fp4rlError, UsageError
from fp4rl.integrations.verl.dispatcher import Dispatcher
from fp4rl.integrations.verl.rollout import Rollout
from fp4rl.models import load_model, save_model
from fp4rl.models.files.static_scales import set_static_amax, static_amax
from fp4rl.sampler import Sampler, Sampling, group_requests
from tests.outside.verl.jobs import ACTOR, MODEL, ROLLOUT, composed

PROMPTS, GROUP, LENGTH, INSERTED = [(5, 6, 7), (9, 8), (11, 12, 13, 14)], 2, 7, [20, 21, 22]


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    if not torch.cuda.is_available():
        import tests.outside.verl.cpu_platform  # noqa: F401
    dist.init_process_group("gloo", f"file://{tmp_path_factory.mktemp('rank')}/group", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Rank:
    """What verl's worker builds."""

    def __init__(self, model, folder, settings=None):
        chosen = {f"{MODEL}.path": model, "trainer.default_local_dir": folder, f"{ACTOR}.optim.lr": 1e-3}
        chosen |= {
            f"{ROLLOUT}.temperature": 0.8,
            f"{ROLLOUT}.ignore_eos": True,
            f"{ACTOR}.optim.total_training_steps": 4,
        }
        config = composed("engine", chosen | (settings or {})).actor_rollout_ref
        actor = omega_conf_to_dataclass(config.actor)
        self.loss = functools.partial(ppo_loss, config=actor)
        self.engine = EngineRegistry.new(
            "language_model", actor.engine.strategy, engine_config=actor.engine, optimizer_config=actor.optim
        )
        self.engine.initialize()
        self.rollout = Rollout(config.rollout, None, None)
        self.hand_over(0)

    def hand_over(self, step):
        self.step = step + 1
        asyncio.run(self.rollout.update_weights(self.engine.get_per_tensor_param()[0], global_steps=step))

    async def advance(self, orders):
        return self.rollout.advance(orders)

    def dialogues(self):
        """Two turns each, as verl's tool agent samples them, with the learner's log-probs."""
        dispatcher = Dispatcher([self.advance], 32, LENGTH)

        async def dialogue(prompt):
            first = await dispatcher.generate("", prompt, {"temperature": 0.8, "max_tokens": prompt[0]})
            second = await dispatcher.generate(
                "", [*prompt, *first.token_ids, *INSERTED], {"temperature": 0.8}
            )
            return {
                "prompts": prompt,
                "responses": first.token_ids + INSERTED + second.token_ids,
                "response_mask": [1] * prompt[0] + [0] * len(INSERTED) + [1] * LENGTH,
                "rollout_log_probs": first.log_probs + [0.0] * len(INSERTED) + second.log_probs,
            }

        async def everything():
            return await asyncio.gather(*map(dialogue, PROMPTS * GROUP))

        rows = asyncio.run(everything())
        for place, row in enumerate(rows):
            row["advantages"] = [(place - 2.0) * kept for kept in row["response_mask"]]
        data = TensorDict({name: nested(row[name] for row in rows) for name in rows[0]}, len(rows))
        data["uid"] = NonTensorStack(*(str(row["prompts"]) for row in rows))
        data["session_id"] = torch.arange(len(rows)) // len(PROMPTS)
        data["global_steps"] = torch.full((len(rows),), self.step)
        tensordict_utils.assign_non_tensor(data, global_batch_size=len(rows))
        scores = self.engine.infer_batch(data)["model_output"]
        data["old_log_probs"] = nested(
            response_from_nested(scores["log_probs"], data["response_mask"]).unbind()
        )
        return data

    def train(self):
        data = self.dialogues()
        metrics = self.engine.train_batch(data, self.loss)["metrics"]
        metrics["lr"] = self.engine.lr_scheduler_step()
        self.hand_over(self.step)
        return data, metrics

    def weights(self):
        return torch.cat(
            [parameter.detach().flatten() for parameter in self.engine.policy.masters.parameters.values()]
        )


def nested(rows):
    return torch.nested.as_nested_tensor([torch.as_tensor(row) for row in rows], layout=torch.jagged)


@pytest.mark.parametrize("settings", [{}, {f"{MODEL}.lora_rank": 4, "fp4rl.recipe": "nvfp4-hopper-fast"}])
@pytest.mark.parametrize("has_experts", [False, True])
def test_dialogues_have_no_gap_and_a_checkpoint_resumes_to_the_bit(
    model, tiny_moe, tmp_path, has_experts, settings
):
    settings = settings | {f"{ACTOR}.optim.lr_scheduler_type": "cosine"}
    first, second = (Rank(tiny_moe if has_experts else model, tmp_path, settings) for _ in range(2))
    start = first.weights()
    first.train()
    first.engine.save_checkpoint(str(tmp_path / "actor"))
    data, metrics = first.train()
    assert torch.equal(data["old_log_probs"].values(), data["rollout_log_probs"].values())
    assert metrics["lr"] == pytest.approx(0.5e-3) and not torch.equal(first.weights(), start)
    second.engine.load_checkpoint(str(tmp_path / "actor"))
    second.hand_over(1)
    assert second.train()[1]["lr"] == metrics["lr"] and torch.equal(second.weights(), first.weights())


def test_without_a_gap_the_update_is_that_of_verls_own_loss(model, tmp_path):
    ranks = [
        Rank(model, tmp_path, {f"{ACTOR}.policy_loss.loss_mode": mode, f"{ACTOR}.optim.optimizer": "SGD"})
        for mode in ("triage", "vanilla")
    ]
    start = ranks[0].weights()
    ours, theirs = (rank.train()[1]["actor/pg_loss"].aggregate() for rank in ranks)
    assert ours == pytest.approx(theirs, rel=1e-5)
    ours, theirs = (rank.weights() - start for rank in ranks)
    # Ours leaves out the response with no advantage, so BF16 sums have another order.
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_a_second_epoch_writes_no_row_again_and_a_fault_moves_no_weight(model, tmp_path):
    rank = Rank(model, tmp_path)
    data, _ = rank.train()
    rank.engine.train_batch(data, rank.loss)
    rows = list(map(json.loads, (tmp_path / "rollouts.jsonl").read_text().splitlines()))
    assert [len(row["token_ids"]) for row in rows] == [prompt[0] + LENGTH for prompt in PROMPTS * GROUP]
    before = rank.weights()
    data["advantages"].values()[1] += 1
    with pytest.raises(Fp4rlError, match="different advantages"):
        rank.engine.train_batch(data, rank.loss)
    data["rollout_log_probs"].values()[0] = torch.nan
    with pytest.raises(Fp4rlError, match="sampler_logprobs holds 1 NaN"):
        rank.engine.train_batch(data, rank.loss)
    assert torch.equal(rank.weights(), before)


def test_a_checkpoint_that_would_not_continue_the_run_is_refused(model, tmp_path):
    saved = tmp_path / "actor"
    rank = Rank(model, tmp_path)
    rank.engine.save_checkpoint(str(saved))
    for settings, message in [
        ({"fp4rl.recipe": "fp8"}, "trained in 'nvfp4'"),
        ({f"{MODEL}.lora_rank": 2}, "lora_rank is 2"),
    ]:
        with pytest.raises(UsageError, match=message):
            Rank(model, tmp_path, settings).engine.load_checkpoint(str(saved))
    (saved / "adam_exp_avg.safetensors").write_bytes(b"")
    with pytest.raises(UsageError, match=r"adam_exp_avg\.safetensors is missing or damaged"):
        rank.engine.load_checkpoint(str(saved))
    with pytest.raises(UsageError, match="no whole checkpoint"):
        rank.engine.load_checkpoint(str(model))


@pytest.mark.parametrize("count", [1, 2])
def test_responses_are_our_own_trainers_on_any_number_of_ranks_in_any_order(model, tmp_path, count):
    ranks = [Rank(model, tmp_path) for _ in range(count)]
    dispatcher, prompts = Dispatcher([rank.advance for rank in ranks], 32, LENGTH), PROMPTS * 4
    random.Random(count).shuffle(prompts)

    async def step():
        outputs = await asyncio.gather(
            *(dispatcher.generate("", prompt, {"top_k": -1}) for prompt in prompts)
        )
        await dispatcher.finish()
        return sorted(output.token_ids for output in outputs)

    own = Sampler(ranks[0].engine.policy.model).generate(group_requests(PROMPTS, 4, 42, 1), Sampling(LENGTH))
    assert (
        asyncio.run(step()) == asyncio.run(step()) == sorted(response.token_ids.tolist() for response in own)
    )


@pytest.mark.parametrize(
    ("prompt", "parameters", "others", "message"),
    [
        ((5, 10**6), {}, {}, "a prompt's token"),
        ((5,), {"min_p": 0.1}, {}, "min_p"),
        ((5,), {"repetition_penalty": 1.1}, {}, "repetition_penalty"),
        ((5,), {}, {"image_data": ["a picture"]}, "text alone"),
    ],
)
def test_a_refused_request_disturbs_no_other_and_stops_the_job(
    model, tmp_path, prompt, parameters, others, message
):
    dispatcher = Dispatcher([Rank(model, tmp_path).advance], 32, LENGTH)

    async def step():
        calls = dispatcher.generate("", prompt, parameters, **others), dispatcher.generate("", (5, 6), {})
        refused, served = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(refused, UsageError) and len(served.token_ids) == LENGTH
        await dispatcher.finish()

    with pytest.raises(Fp4rlError, match=message):
        asyncio.run(step())


@pytest.mark.parametrize("max_model_len", [None, 20])
def test_a_response_ends_where_the_positions_do(model, tmp_path, max_model_len):
    rank = Rank(model, tmp_path, {f"{ROLLOUT}.max_model_len": max_model_len or "null"})
    positions = max_model_len or rank.engine.policy.model.config.max_positions
    dispatcher = Dispatcher([rank.advance], positions, LENGTH)
    assert len(asyncio.run(dispatcher.generate("", [5] * (positions - 2), {})).token_ids) == 2
    with pytest.raises(UsageError, match=f"none of the {positions} positions.*max_prompt_length"):
        asyncio.run(dispatcher.generate("", [5] * positions, {}))


def test_a_checkpoint_holds_the_template_that_verl_uses(model, tmp_path):
    template = "Q: {{ messages[0].content }} A:"
    custom = {f"{MODEL}.lora_rank": 2, f"{MODEL}.custom_chat_template": f"'{template}'"}
    Rank(model, tmp_path, custom).engine.save_checkpoint(str(tmp_path / "actor"))
    assert Tokenizer.load(tmp_path / "actor").inner.chat_template == template
    with pytest.raises(UsageError, match="custom_chat_template"):
        Rank(model, tmp_path, {f"{MODEL}.lora_adapter_path": tmp_path / "actor"})


@pytest.mark.parametrize("settings", [{}, {f"{MODEL}.lora_rank": 4}])
def test_static_scales_are_kept_moved_and_resumed(model, tmp_path, settings):
    start = load_model(model, "nvfp4", torch.device("cpu"))
    set_static_amax(start, dict.fromkeys(start.projections(), torch.tensor([0.65625])))
    save_model(start, Tokenizer.load(model), tmp_path / "static")
    first, second = (Rank(tmp_path / "static", tmp_path, settings) for _ in range(2))
    reference = type(first.engine)(copy.copy(first.engine.engine_config), None)
    object.__setattr__(reference.engine_config, "forward_only", True)
    reference.initialize()
    data, _ = first.train()
    scored = reference.infer_batch(data)["model_output"]["log_probs"]
    assert torch.equal(
        response_from_nested(scored, data["response_mask"]).values(), data["old_log_probs"].values()
    )
    moved = static_amax(first.engine.policy.model)
    assert moved.keys() == start.projections().keys() and max(moved.values()) > 0.65625
    first.engine.save_checkpoint(str(tmp_path / "actor"))
    data, _ = first.train()
    assert torch.equal(data["old_log_probs"].values(), data["rollout_log_probs"].values())
    second.engine.load_checkpoint(str(tmp_path / "actor"))
    second.hand_over(1)
    second.train()
    assert torch.equal(second.weights(), first.weights())
    with pytest.warns(UserWarning, match="drops the model's static scales.*fp4rl.recipe"):
        Rank(tmp_path / "static", tmp_path, {"fp4rl.recipe": "bf16"})
