"""Routing tokens to experts and summing what comes back."""

import torch
from torch import Tensor

from fp4rl.backends.records import Dispatch


def route(logits: Tensor, top_k: int, renormalize: bool, forced: Tensor | None) -> tuple[Tensor, Tensor]:
    choices = (
        logits.argsort(dim=-1, descending=True, stable=True)[:, :top_k] if forced is None else forced.long()
    )
    logits = logits.double()
    gates = logits.gather(1, choices).softmax(-1) if renormalize else logits.softmax(-1).gather(1, choices)
    return choices.int().contiguous(), gates.float()


def dispatch(choices: Tensor, experts: int) -> Dispatch:
    order = choices.flatten().argsort(stable=True)
    counts = torch.bincount(choices.flatten(), minlength=experts)
    return Dispatch(counts.int(), (order // choices.shape[1]).int(), order.argsort().view_as(choices).int())


def combine(rows: Tensor, places: Tensor, gates: Tensor | None) -> Tensor:
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
    for choice in range(places.shape[1]):
        chosen = rows[places[:, choice]].float()
        total += chosen if gates is None else chosen * gates[:, choice, None]
    return total.to(rows.dtype)


def combine_backward(gradient: Tensor, rows: Tensor, places: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    per_choice = gradient.float().unsqueeze(1)
    rows_gradient = torch.empty_like(rows)
    rows_gradient[places] = (per_choice * gates.unsqueeze(-1)).to(rows.dtype)
    return rows_gradient, (per_choice * rows[places]).sum(-1)
