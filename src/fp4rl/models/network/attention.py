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
from fp4rl.nn.activation import InputForm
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
        # The rotary kernel applies these.
        eps = spec.head_norm_eps
        self.q_norm = None if eps is None else RMSNorm(self.heads.dim, eps)
        self.k_norm = None if eps is None else RMSNorm(self.heads.dim, eps)

    def new_cache(self, table: AddressTable) -> KVCache:
        return KVCache(self.heads, self.cache_format, table, self.index)

    def key_means_in(self, row: Tensor) -> Tensor:
        """A view [kv heads, dim] of the start of this layer's `row` of the key means, which may be larger."""
        return row.view(-1)[: self.heads.kv * self.heads.dim].view(self.heads.kv, self.heads.dim)

    def input_form(self, device: torch.device) -> InputForm:
        return self.qkv_proj.input_form(device)

    def forward(self, x: Activation, step: Pass) -> Tensor:
        qkv = self.spacing.spread(self.qkv_proj(x.handle, quantized=x.quantized))
        rotation = self._rotary_inputs(step)
        cache = self._own_cache(step)
        write = None if cache is None or step.slots is None else CacheWrite(cache, step.slots)
        if isinstance(step.batch, PackedLayout):
            attended = attention(qkv, self.heads, rotation, step.batch, write, self.backend, self.rotary)
        else:
            assert cache is not None
            rotated = self.backend.rotate(qkv, self.heads, rotation, write)
            self.rotary(rotated)
            attended = self.backend.attend_cached(rotated, cache, step.batch).flatten(1)
        attended = self.spacing.gather(attended)
        return self.o_proj(attended, quantized=self.o_proj.quantize_input(attended).quantized)

    def _own_cache(self, step: Pass) -> KVCache | None:
        if step.cache is None:
            return None
        cache = step.cache.layers[self.index]
        assert isinstance(cache, KVCache)
        return cache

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
            query_gain=None if self.q_norm is None else self.q_norm.weight,
            key_gain=None if self.k_norm is None else self.k_norm.weight,
            eps=self.spec.head_norm_eps or 0.0,
            round_to_fp8=exact and self.cache_format == "fp8",
            nvfp4=nvfp4,
        )


def share_rotary_tables(mixers: Iterable[Attention], positions: int, device: torch.device) -> None:
    """Gives each mixer its tables. Those that rotate alike get the same tensors."""
    made: dict[tuple[RotarySpec | None, int], RotaryTables] = {}
    for mixer in mixers:
        key = (mixer.spec.rotary, mixer.heads.dim)
        if key not in made:
            made[key] = rotary_tables(mixer.spec, positions, device)
        mixer.tables = made[key]


def check_kernels(mixers: Iterable[Attention], backend: Backend, device: torch.device) -> None:
    """Once for each kind of heads, because a GPU backend runs its kernels to check them."""
    for heads, cache_format in dict.fromkeys((mixer.heads, mixer.cache_format) for mixer in mixers):
        backend.check_attention(heads, cache_format == "fp8", device)
        if cache_format == "nvfp4":
            backend.check_nvfp4_cache(heads, device)
