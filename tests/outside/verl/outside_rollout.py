"""Stands in for a stock vLLM, which needs a GPU: long responses that the learner finds far less likely."""

import random
from collections import Counter

import ray
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput


class Server:
    def __init__(self):
        self.seen = Counter()

    def generate(self, prompt_ids, **_):
        self.seen[prompt := str(prompt_ids)] += 1
        draw = random.Random(f"{prompt} {self.seen[prompt]}")
        count = draw.randint(5, 290)
        return TokenOutput(
            token_ids=[draw.randrange(5, 30) for _ in range(count)],
            log_probs=[-draw.uniform(4, 8) for _ in range(count)],
            stop_reason="completed",
            extra_fields={"global_steps": 0},
        )

    def sleep(self):
        pass


class Replica(RolloutReplica):
    async def launch_servers(self):
        self._server_handle = (
            ray.remote(Server).options(name="outside", get_if_exists=True, num_cpus=0).remote()
        )
        self.servers, self._server_address = [self._server_handle], f"outside{self.replica_rank}"


class Rollout(base.BaseRollout):
    async def resume(self, tags):
        pass

    async def release(self):
        pass

    async def update_weights(self, weights, **_):
        assert dict(weights), "the stock engine sends its tensors"


base._ROLLOUT_REGISTRY["outside", "async"] = f"{__name__}.Rollout"
RolloutReplicaRegistry.register("outside", lambda: Replica)
