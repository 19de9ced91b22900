"""The processes that train together, and everything that they send each other."""

import contextlib
import datetime
import json
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp4rl.errors import Fp4rlError, UsageError

RANK_TIMEOUT = 1800.0
"""The seconds that a rank waits for the others, by default."""

# Gloo raises a plain RuntimeError for everything, so only its words tell a lost rank from a fault of this one.
_LOST_RANK = re.compile(
    r"(?i)(connection|socket) (closed|reset|refused)|broken pipe|timed? ?out|process exited|was aborted"
)


class RankError(Fp4rlError):
    """Another rank has died, or does not answer."""


def _collective(kind: str) -> Any:
    """torch 2.13 has new names for these two, and deprecates the only ones that 2.11 has."""
    older = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}[kind]
    return getattr(dist, f"{kind}_single", None) or getattr(dist, older)


def is_launched_by_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ


def rank_device(name: str) -> str:
    """Under torchrun, each rank takes the card of its place on the machine."""
    wants_a_card = name == "cuda" or (name == "auto" and torch.cuda.is_available())
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if wants_a_card and is_launched_by_torchrun() else name


class World:
    """Without torchrun it is one process, which sends nothing."""

    def __init__(self, device: torch.device, timeout: float | None = None) -> None:
        """With a `timeout` in seconds, joins torchrun's group if there is one."""
        self.device = device
        self.is_distributed = timeout is not None and is_launched_by_torchrun()
        self.sent: Counter[str] = Counter()
        """Bytes by purpose: the size of each collective's whole result, or whole input if that is larger."""
        if self.is_distributed and not dist.is_initialized():
            is_gpu = device.type == "cuda"
            dist.init_process_group(
                "nccl" if is_gpu else "gloo",
                timeout=datetime.timedelta(seconds=timeout or 0),
                device_id=device if is_gpu else None,
            )
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if self.is_distributed else (0, 1)
        if self.size > 1 and device.type == "cuda" and self.is_writer:
            warnings.warn(
                "sharded training has run on CPUs and on one GPU, but never on several", stacklevel=2
            )

    @property
    def is_writer(self) -> bool:
        return self.rank == 0

    def share(self, count: int, unit: int = 1) -> range:
        """This rank's run of `count` items, in whole units. It may be empty."""
        units = math.ceil(count / unit)
        first_unit = math.ceil(units * self.rank / self.size)
        end_unit = math.ceil(units * (self.rank + 1) / self.size)
        return range(min(first_unit * unit, count), min(end_unit * unit, count))

    @contextlib.contextmanager
    def _sending(self, purpose: str, size: int) -> Iterator[None]:
        self.sent[purpose] += size
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, dist.DistNetworkError) and not _LOST_RANK.search(str(error)):
                raise
            raise RankError(
                f"rank {self.rank} stops, because another rank has died or did not answer within --rank-timeout. "
                "Start the run again with --resume."
            ) from error

    def sum(self, tensor: Tensor, purpose: str) -> Tensor:
        """In place."""
        if self.is_distributed:
            with self._sending(purpose, tensor.nbytes):
                dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        """A rank whose own flag is set knows the answer, so its host does not wait for its GPU."""
        if not self.is_distributed:
            return flag
        total = self.sum(torch.full((1,), int(flag), device=self.device), "control")
        return flag or bool(total)

    def wait(self) -> None:
        """Until every rank is here."""
        self.any(False)

    def gather(self, part: Tensor, purpose: str) -> Tensor:
        """[ranks, *part.shape]. Sent as bytes, which every backend takes."""
        whole = part.new_empty(self.size, *part.shape)
        with self._sending(purpose, whole.nbytes):
            _collective("all_gather")(
                whole.view(-1).view(torch.uint8), part.contiguous().view(-1).view(torch.uint8)
            )
        return whole

    def start_scattered_sum(self, whole: Tensor, purpose: str) -> Callable[[], Tensor]:
        """Sums everyone's `whole` in place, in the background. The result waits, and returns this rank's part."""
        part = whole.unflatten(0, (self.size, -1))[self.rank]
        with self._sending(purpose, whole.nbytes):
            work = _collective("reduce_scatter")(part, whole, async_op=True)

        def finish() -> Tensor:
            with self._sending(purpose, 0):
                work.wait()
            return part

        return finish

    def gather_bytes(self, data: bytes, purpose: str) -> list[bytes]:
        lengths = self.gather(torch.tensor([len(data)], device=self.device), "control").flatten().tolist()
        padded = torch.frombuffer(bytearray(data.ljust(max(*lengths, 1))), dtype=torch.uint8).to(self.device)
        rows = self.gather(padded, purpose).cpu().numpy()
        return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]

    def each(self, work: Callable[[], Any], failure: type[Fp4rlError] = UsageError) -> list[Any]:
        """Every rank's result, sent as JSON. If one rank raises `failure`, all do."""
        if not self.is_distributed:
            return [work()]
        try:
            outcome = {"result": work()}
        except failure as error:
            outcome = {"error": str(error)}
        message = json.dumps(outcome, default=str).encode()
        outcomes = [json.loads(data) for data in self.gather_bytes(message, "control")]
        for other in outcomes:
            if "error" in other:
                raise failure(other["error"])
        return [other["result"] for other in outcomes]

    def close(self) -> None:
        if self.is_distributed and dist.is_initialized():
            dist.destroy_process_group()
