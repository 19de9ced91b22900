"""The small records that pass between layers and backends."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Temperature = float | Tensor
"""One for all rows of logits, or FP64 [rows]. Both give a row the same bits."""


def by_row(temperature: Temperature, logits: Tensor) -> Tensor:
    """FP64 [rows, 1]. A GPU rounds a division by a number otherwise than one by a tensor."""
    if isinstance(temperature, Tensor):
        return temperature[:, None]
    return logits.new_full((len(logits), 1), temperature, dtype=torch.float64)


class Quantized(NamedTuple):
    """One operand of a matrix product, [..., rows, K], which stands for values * scale[..., None]."""

    values: Tensor | None
    """Each element times its block scale. Exact in BF16, and in E4M3 where a backend uses that.
    On the meta device for a weight that is held packed only."""
    scale: Tensor | None = None
    """FP32 outer scale, [..., rows] or [..., 1]."""
    codes: Tensor | None = None
    """The packed form, if it was asked for: uint8 pairs for NVFP4, E4M3 for MXFP8 and FP8."""
    block_scales: Tensor | None = None
    amax: Tensor | None = None
    """The maximum behind `scale`, kept so that no consumer measures it again."""

    @property
    def expanded(self) -> Tensor:
        assert self.values is not None, "a compacted operand must be expanded first"
        return self.values

    @property
    def is_expanded(self) -> bool:
        return self.values is not None and not self.values.is_meta

    @property
    def has_nvfp4_codes(self) -> bool:
        return self.codes is not None and self.codes.dtype == torch.uint8

    @property
    def stored_bytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None and not part.is_meta)

    def packed_only(self) -> "Quantized":
        """Without the values' memory, but with their shape and type, so that they can be made again."""
        return self._replace(values=self.expanded.to("meta"))

    def compact(self) -> "Quantized":
        """The smallest form that still decodes to the same numbers."""
        return self if self.codes is None else self._replace(values=None)


class Norm(NamedTuple):
    """RMSNorm, or LayerNorm if `centered`. Gain and bias are rounded to the input's dtype."""

    gain: Tensor
    bias: Tensor | None
    eps: float
    centered: bool = False
    gain_offset: float = 0.0
    """Added to the gain after it is rounded."""


Gating = Literal["silu", "gelu", "sigmoid"]
"""The function of a gate. GELU is its approximation by tanh."""
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
"""That approximation is x · sigmoid(GELU_LINEAR · x + GELU_CUBIC · x³)."""

HOPPER_HEAD_SIZES = (32, 64, 128, 256)


class Heads(NamedTuple):
    """A token's heads lie in one row: queries, then keys, then values."""

    query: int
    kv: int
    dim: int
    softmax_scale: float
    window: int = 0
    """How many tokens a query sees, its own included. 0 is all."""

    @property
    def total(self) -> int:
        return self.query + 2 * self.kv

    def split(self, rotated: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views q, k and v, each [tokens, heads, dim], of [tokens, total, dim]."""
        q, k, v = rotated.split([self.query, self.kv, self.kv], dim=1)
        return q, k, v


class NVFP4Caching(NamedTuple):
    """What an NVFP4 cache does to the rotated keys and values."""

    positions: Tensor
    """The true ones, also in a layer that does not rotate."""
    key_means: Tensor | None
    """FP32 [kv heads, dim], subtracted from every key. That moves all of a query's scores alike."""
    rounds: bool
    """Whether the full pass also attends over the rounded numbers."""


class RotaryInputs(NamedTuple):
    """What happens to heads between the projection and attention."""

    positions: Tensor
    cos: Tensor
    """FP32 [positions, dim/2]; channel i pairs with channel i + dim/2."""
    sin: Tensor
    query_gain: Tensor | None
    """Per-head RMSNorm before the rotation, for models that have one."""
    key_gain: Tensor | None
    eps: float
    round_to_fp8: bool
    """Round keys and values as an FP8 cache does."""
    nvfp4: NVFP4Caching | None = None
    gain_offset: float = 0.0


class DeltaHeads(NamedTuple):
    """Of Gated DeltaNet. A token's row holds its queries, then its keys, then its values."""

    key_heads: int
    """There are as many query heads. Neighbouring value heads share one of each."""
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """Of the convolution over that row."""

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.outputs

    @property
    def outputs(self) -> int:
        return self.value_heads * self.value_dim


class DeltaInputs(NamedTuple):
    qkv: Tensor
    """BF16 [tokens, heads.channels], before the convolution. Its rows may lie apart."""
    gates: Tensor
    """BF16 [tokens, 2 * heads.value_heads]: the logits of each head's writing strength, and then of its decay."""
    kernel: Tensor
    """[heads.channels * heads.taps], of the convolution. It is rounded to BF16."""
    log_rate: Tensor
    """[heads.value_heads]. A token's decay is exp(-exp(log_rate) · softplus(logit + decay_bias))."""
    decay_bias: Tensor
    """[heads.value_heads]. It is rounded to BF16."""


class TokenScores(NamedTuple):
    """FP32 [tokens] each, for the distribution softmax(logits / temperature)."""

    logprobs: Tensor
    log_normalizer: Tensor
    entropy: Tensor


class Dispatch(NamedTuple):
    """Rows sorted by expert. All of it is int32 and stays on the device."""

    counts: Tensor
    """[experts]."""
    sources: Tensor | None = None
    """[rows]: the input row that each sorted row copies. None if the input is already sorted."""
    places: Tensor | None = None
    """[tokens, top_k]: the sorted row of each of a token's choices."""
