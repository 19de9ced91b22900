"""Which drafts get a row of a pass, and how many of each sequence's tokens then stand.

A sequence's run of rows holds its newest token and then its first drafts. Each row samples the next token from the
response's own random stream. It stands if every draft up to that row is the token that was sampled in its place.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

LONGEST_RUN = 8


class Rows(NamedTuple):
    places: Tensor
    """[rows], rising: sequence * LONGEST_RUN + the row's place in its run."""
    starts: Tensor
    """[sequences + 1]."""


def share_rows(chances: Tensor, room: Tensor, rows: int) -> Rows:
    """Each sequence that has `room` for a token gets a row, and the likeliest drafts get the rest.

    Any that are left over go where there is no room. They only pad the pass.
    """
    depths = torch.arange(LONGEST_RUN, device=room.device)
    worth = F.pad(chances, (1, 0), value=2.0).masked_fill(depths >= room[:, None], -1)
    # Stable, so that among equals a draft comes after those that it follows.
    places = worth.flatten().sort(descending=True, stable=True).indices[:rows].sort().values
    firsts = torch.arange(0, worth.numel() + 1, LONGEST_RUN, device=room.device)
    return Rows(places, torch.searchsorted(places, firsts))


def accept(rows: Rows, chosen: Tensor, drafts: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
    """The `chosen` tokens as [sequences, LONGEST_RUN], and how many of each sequence's stand."""
    sampled = (
        chosen.new_zeros(len(room) * LONGEST_RUN).index_copy_(0, rows.places, chosen).view(-1, LONGEST_RUN)
    )
    right = (sampled[:, :-1] == drafts).cumprod(1).sum(1)
    return sampled, torch.minimum(right + 1, torch.minimum(rows.starts.diff(), room))
