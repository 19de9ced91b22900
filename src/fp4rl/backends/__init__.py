"""One protocol for the arithmetic, and its implementations."""

from fp4rl.backends.cache import (
    PAGE_TOKENS,
    AddressTable,
    CacheWrite,
    DecodeBatch,
    KVCache,
    LayerCache,
    PagedCache,
    RowRuns,
)
from fp4rl.backends.layout import PackedLayout
from fp4rl.backends.protocol import Backend, BackendName
from fp4rl.backends.records import (
    DeltaHeads,
    DeltaInputs,
    Dispatch,
    Gating,
    Heads,
    Norm,
    NVFP4Caching,
    Quantized,
    RotaryInputs,
    TokenScores,
)
from fp4rl.backends.selection import default_device, get_backend, layer_backend
from fp4rl.backends.states import StateCache, StatePlan

__all__ = [
    "PAGE_TOKENS",
    "AddressTable",
    "Backend",
    "BackendName",
    "CacheWrite",
    "DecodeBatch",
    "DeltaHeads",
    "DeltaInputs",
    "Dispatch",
    "Gating",
    "Heads",
    "KVCache",
    "LayerCache",
    "NVFP4Caching",
    "Norm",
    "PackedLayout",
    "PagedCache",
    "Quantized",
    "RotaryInputs",
    "RowRuns",
    "StateCache",
    "StatePlan",
    "TokenScores",
    "default_device",
    "get_backend",
    "layer_backend",
]
