"""The token mixer that attends, with its cache of keys and values."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fp4rl.backends import (
    AddressTable,
    Backend,
    CacheWrite,
    KVCache,
    NVFP4Caching,
    PackedLayout,
    RotaryInputs,
)
from fp4rl.models.architecture.specs import AttentionSpec, RotarySpec
from fp4rl.models.network.layers import HookPoint, RMSNorm, build_linear
from fp4rl.models.network.passes import Pass
from fp4rl.models.network.rotary import HeadSpacing, RotaryTables, rotary_tables
from fp4rl.nn import Activation
from fp4rl.nn.activation import InputForm, swiglu
from fp4rl.nn.attention import attention
from fp4rl.recipes import CacheFormat


class Attention(torch.nn.Module):
    tables: RotaryTables
    """From share_rotary_tables(). They are no buffers, because a model's dtype must not reach them."""

    def __init__(self, spec: AttentionSpec, index: int, cache_format: CacheFormat, backend: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.index = index
        self.cache_format = cache_format
        self.backend = backend
        self.heads = spec.heads
        self.spacing = HeadSpacing(spec)
        self.key_means: Tensor | None = None
        """This layer's part of the decoder's."""
        self.rotary = HookPoint()
        linears = spec.linears()
        self.qkv_proj = build_linear(linears["qkv_proj"], backend)
        self.o_proj = build_linear(linears["o_proj"], backend)
        self.q_norm = self._head_norm(spec.query_heads)
        self.k_norm = self._head_norm(spec.kv_heads)

    def _head_norm(self, heads: int) -> RMSNorm | None:
        spec = self.spec
        if spec.head_norm_eps is None:
            return None
        width = heads * spec.head_dim if spec.norms_span_heads else spec.head_dim
        return RMSNorm(width, spec.head_norm_eps, spec.has_zero_centered_norms)

    def new_cache(self, table: AddressTable) -> KVCache:
        return KVCache(self.heads, self.cache_format, table, self.index)

    def key_means_in(self, row: Tensor) -> Tensor:
        """A view [kv heads, dim] of the start of this layer's `row` of the key means, which may be larger."""
        return row.view(-1)[: self.heads.kv * self.heads.dim].view(self.heads.kv, self.heads.dim)

    def input_form(self, device: torch.device) -> InputForm:
        return self.qkv_proj.input_form(device)

    def forward(self, x: Activation, step: Pass) -> Tensor:
        qkv, gates = self._without_gates(self.qkv_proj(x.handle, quantized=x.quantized))
        if self.spec.norms_span_heads:
            qkv = self._normed_across_heads(qkv)
        attended = self.spacing.gather(self._attend(self.spacing.spread(qkv), step))
        if gates is None:
            return self.o_proj(attended, quantized=self.o_proj.quantize_input(attended).quantized)
        form = self.o_proj.input_form(attended.device)
        gated = swiglu(torch.cat([gates, attended], 1), form, self.backend, "sigmoid")
        return self.o_proj(gated.handle, quantized=gated.quantized)

    def _without_gates(self, projected: Tensor) -> tuple[Tensor, Tensor | None]:
        spec = self.spec
        if not spec.is_gated:
            return projected, None
        paired, keys_and_values = projected.tensor_split([2 * spec.query_heads * spec.head_dim], 1)
        queries, gates = paired.unflatten(1, (spec.query_heads, 2, spec.head_dim)).unbind(2)
        return torch.cat([queries.flatten(1), keys_and_values], 1), gates.flatten(1)

    def _normed_across_heads(self, qkv: Tensor) -> Tensor:
        assert self.q_norm is not None and self.k_norm is not None
        keys = len(self.k_norm.weight)
        q, k, v = qkv.split([len(self.q_norm.weight), keys, keys], 1)
        normed = [
            norm.of(part.contiguous(), self.backend) for norm, part in ((self.q_norm, q), (self.k_norm, k))
        ]
        return torch.cat([*normed, v], 1)

    def _attend(self, qkv: Tensor, step: Pass) -> Tensor:
        rotation = self._rotary_inputs(step)
        write = None
        if step.cache is not None and step.slots is not None:
            cache = step.cache.layers[self.index]
            assert isinstance(cache, KVCache)
            pool = step.cache.pool_of(cache)
            write = CacheWrite(cache, step.slots[pool])
        if isinstance(step.batch, PackedLayout):
            return attention(qkv, self.heads, rotation, step.batch, write, self.backend, self.rotary)
        assert write is not None
        rotated = self.backend.rotate(qkv, self.heads, rotation, write)
        self.rotary(rotated)
        return self.backend.attend_cached(rotated, write.cache, step.attention_batch(pool)).flatten(1)

    def _rotary_inputs(self, step: Pass) -> RotaryInputs:
        positions = step.batch.positions
        exact = self.backend.exact
        nvfp4 = NVFP4Caching(positions, self.key_means, exact) if self.cache_format == "nvfp4" else None
        if self.spec.rotary is None:
            # Every token reads the only row of such a layer's tables.
            positions = step.zero_positions
        return RotaryInputs(
            positions=positions,
            cos=self.tables.cos,
            sin=self.tables.sin,
            query_gain=self._head_gain(self.q_norm),
            key_gain=self._head_gain(self.k_norm),
            eps=self.spec.head_norm_eps or 0.0,
            round_to_fp8=exact and self.cache_format == "fp8",
            nvfp4=nvfp4,
            gain_offset=float(self.spec.has_zero_centered_norms),
        )

    def _head_gain(self, norm: RMSNorm | None) -> Tensor | None:
        """For the rotary kernel, which applies the norms of single heads."""
        if norm is None or self.spec.norms_span_heads:
            return None
        return self.spacing.spread(norm.weight[None])[0]


def share_rotary_tables(mixers: Iterable[Attention], positions: int, device: torch.device) -> None:
    """Gives each mixer its tables. Those that rotate alike get the same tensors."""
    made: dict[tuple[RotarySpec | None, int], RotaryTables] = {}
    for mixer in mixers:
        key = (mixer.spec.rotary, mixer.heads.dim)
        if key not in made:
            made[key] = rotary_tables(mixer.spec, positions, device)
        mixer.tables = made[key]
