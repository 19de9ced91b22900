"""Top-k and top-p."""

import torch
from torch import Tensor


def keep_likeliest(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Set the logits outside the kept set to -inf. Tokens that tie with the last kept one stay."""
    if not top_k and top_p == 1:
        return logits
    ranked = logits.topk(min(top_k or logits.shape[1], logits.shape[1]), dim=-1).values
    probabilities = (ranked.float() / temperature).softmax(-1)
    kept = (probabilities.cumsum(-1) - probabilities < top_p).sum(-1, keepdim=True).clamp_(min=1)
    return logits.masked_fill(logits < ranked.gather(1, kept - 1), -torch.inf)
