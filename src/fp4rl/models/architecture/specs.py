"""What a decoder layer is made of, as plain data. Modules, tensor names, adapters and estimates all follow from it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from fp4rl.backends import DeltaHeads, Gating, Heads
from fp4rl.backends.records import HOPPER_HEAD_SIZES

_BF16_BYTES = 2


@dataclass(frozen=True)
class LinearSpec:
    """One matrix product, which may stand for several matrices of a checkpoint."""

    inputs: int
    parts: Mapping[str, int]
    """The rows of each matrix that it fuses, in order, by the name that recipes, adapters and files use."""
    bias: bool = False
    experts: int | None = None
    stored_as: str | None = None
    """Its name within the layer, if checkpoints hold it as one tensor that is not named after its parts."""
    has_stacked_adapter: bool = False
    """Whether PEFT and engines take one pair of factors for all of its experts and parts."""
    writes_stream: bool = False
    """Whether its output is added to the residual stream."""
    gives_gates: bool = False
    """Such a linear, like a router, is no projection: it stays in BF16, and takes no adapter."""

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())

    def spans(self) -> dict[str, range]:
        """Where each part's rows lie."""
        spans = {}
        start = 0
        for name, rows in self.parts.items():
            spans[name] = range(start, start + rows)
            start += rows
        return spans


@dataclass(frozen=True)
class NormSpec:
    name: str
    """The same name means different places in different architectures."""
    width: int
    eps: float
    is_zero_centered: bool = False
    """Whether it multiplies by 1 + its weight."""


@dataclass(frozen=True)
class RotarySpec:
    settings: Mapping[str, Any] = field(hash=False)
    """Checked, under transformers' keys, with rope_type and rope_theta always among them."""
    channels: int
    """How many of a head's channels rotate."""
    amplitude: float
    """What those channels of queries and keys are multiplied by."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    name: ClassVar[str] = "self_attn"
    input_readers: ClassVar[tuple[str, ...]] = ("qkv_proj",)

    width: int
    query_heads: int
    kv_heads: int
    head_dim: int
    """As the weights have it."""
    softmax_scale: float
    rotary: RotarySpec | None
    window: int | None = None
    """How many tokens a query sees, its own included, if not all."""
    head_norm_eps: float | None = None
    """Of the norms on each head's query and key, if it has them."""
    norms_span_heads: bool = False
    """Whether one such norm takes all of a token's queries, and one all of its keys."""
    has_zero_centered_norms: bool = False
    is_gated: bool = False
    """Whether q_proj follows each head's query with a gate, whose sigmoid multiplies that head's output."""
    qkv_bias: bool = False
    output_bias: bool = False
    pads_heads: bool = False
    """Whether heads are padded to a size that the kernels take."""
    fused_in_files: bool = False

    @property
    def heads(self) -> Heads:
        """As the kernels and the cache hold them, with any padding."""
        dim = self.head_dim
        if self.pads_heads:
            dim = min((size for size in HOPPER_HEAD_SIZES if size >= dim), default=dim)
        return Heads(self.query_heads, self.kv_heads, dim, self.softmax_scale, self.window or 0)

    def linears(self) -> dict[str, LinearSpec]:
        queries = self.query_heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        gates = queries if self.is_gated else 0
        if self.fused_in_files:
            parts = {"qkv_proj": queries + gates + 2 * keys}
        else:
            parts = {"q_proj": queries + gates, "k_proj": keys, "v_proj": keys}
        return {
            "qkv_proj": LinearSpec(self.width, parts, self.qkv_bias),
            "o_proj": LinearSpec(queries, {"o_proj": self.width}, self.output_bias, writes_stream=True),
        }

    def saved_bytes(self, bf16_inputs: bool, recomputes_mlp: bool) -> int:
        heads = self.heads
        attended = heads.query * heads.dim
        stream_and_outputs = _BF16_BYTES * (self.width + heads.total * heads.dim + attended)
        softmax_totals = 4 * heads.query
        if not bf16_inputs:
            inputs = self.width + attended
        elif self.pads_heads or self.is_gated:
            # The input of o_proj is a copy, without any padding.
            inputs = _BF16_BYTES * (self.width + heads.query * self.head_dim)
        else:
            # The input of o_proj is attention's own output.
            inputs = _BF16_BYTES * self.width
        extras = 2 * attended if self.is_gated else 0
        if self.norms_span_heads:
            extras += (heads.query + heads.kv) * heads.dim
        return stream_and_outputs + softmax_totals + inputs + _BF16_BYTES * extras


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """Gated DeltaNet (arXiv 2412.06464), which keeps a state of fixed size in place of keys and values."""

    name: ClassVar[str] = "linear_attn"
    input_readers: ClassVar[tuple[str, ...]] = ("in_proj_qkvz", "in_proj_ba")

    width: int
    heads: DeltaHeads
    norm_eps: float

    def linears(self) -> dict[str, LinearSpec]:
        heads = self.heads
        return {
            "in_proj_qkvz": LinearSpec(
                self.width, {"in_proj_qkv": heads.channels, "in_proj_z": heads.outputs}
            ),
            "in_proj_ba": LinearSpec(
                self.width, {"in_proj_b": heads.value_heads, "in_proj_a": heads.value_heads}, gives_gates=True
            ),
            "out_proj": LinearSpec(heads.outputs, {"out_proj": self.width}, writes_stream=True),
        }

    def saved_bytes(self, bf16_inputs: bool, recomputes_mlp: bool) -> int:
        heads = self.heads
        # The stream, and the input before it is rounded. Then both projections, the recurrence's output, and
        # that output's norm beside its gate.
        rows = 2 * self.width + heads.channels + 2 * heads.value_heads + 4 * heads.outputs
        inputs = _BF16_BYTES * heads.outputs if bf16_inputs else self.width + heads.outputs
        return _BF16_BYTES * rows + inputs


@dataclass(frozen=True, kw_only=True)
class DenseMLPSpec:
    name: ClassVar[str] = "mlp"
    input_readers: ClassVar[tuple[str, ...]] = ("gate_up_proj",)

    width: int
    hidden: int
    gating: Gating = "silu"
    bias: bool = False
    fused_in_files: bool = False

    def linears(self) -> dict[str, LinearSpec]:
        if self.fused_in_files:
            parts = {"gate_up_proj": 2 * self.hidden}
        else:
            parts = {"gate_proj": self.hidden, "up_proj": self.hidden}
        return {
            "gate_up_proj": LinearSpec(self.width, parts, self.bias),
            "down_proj": LinearSpec(self.hidden, {"down_proj": self.width}, self.bias, writes_stream=True),
        }

    def saved_bytes(self, bf16_inputs: bool, recomputes_mlp: bool) -> int:
        gate_up = 0 if recomputes_mlp else 2 * self.hidden
        input_bytes = _BF16_BYTES if bf16_inputs else 1
        return _BF16_BYTES * (self.width + gate_up) + input_bytes * (self.width + self.hidden)


class StackedExperts(NamedTuple):
    """The names, within a layer, of a checkpoint that holds all experts' matrices in one tensor."""

    router: str
    gate_up: str
    down: str


@dataclass(frozen=True, kw_only=True)
class ExpertMLPSpec:
    name: ClassVar[str] = "mlp"

    width: int
    hidden: int
    """Of one expert."""
    count: int
    top_k: int
    renormalize: bool
    stacked: StackedExperts | None = None
    has_stacked_adapters: bool = False
    shared: DenseMLPSpec | None = None
    """An expert that every token takes. The router's last row gives its gate, through a sigmoid."""

    @property
    def input_readers(self) -> tuple[str, ...]:
        shared = ("shared_expert.gate_up_proj",) if self.shared else ()
        return ("gate_up_proj", "gate", *shared)

    def linears(self) -> dict[str, LinearSpec]:
        router, gate_up, down = self.stacked or (None, None, None)
        gate_and_up = {"gate_proj": self.hidden, "up_proj": self.hidden}
        gates = {"gate": self.count, "shared_expert_gate": 1} if self.shared else {"gate": self.count}
        shared = self.shared.linears() if self.shared else {}
        stack = functools.partial(
            LinearSpec, experts=self.count, has_stacked_adapter=self.has_stacked_adapters
        )
        return {
            "gate": LinearSpec(self.width, gates, stored_as=router, gives_gates=True),
            "gate_up_proj": stack(self.width, gate_and_up, stored_as=gate_up),
            "down_proj": stack(self.hidden, {"down_proj": self.width}, stored_as=down, writes_stream=True),
            **{f"shared_expert.{name}": linear for name, linear in shared.items()},
        }

    def saved_bytes(self, bf16_inputs: bool, recomputes_mlp: bool) -> int:
        hidden = self.top_k * self.hidden
        # The stream, the router's input, and each chosen expert's output.
        full_rows = (2 + self.top_k) * self.width
        input_bytes = _BF16_BYTES if bf16_inputs else 1
        routed = _BF16_BYTES * (full_rows + 2 * hidden) + input_bytes * (self.width + hidden)
        if self.shared is None:
            return routed
        # It saves its output where a dense MLP saves the stream, and it shares the others' input.
        return routed + self.shared.saved_bytes(bf16_inputs, recomputes_mlp) - input_bytes * self.width


MixerSpec = AttentionSpec | DeltaNetSpec
MLPSpec = DenseMLPSpec | ExpertMLPSpec


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """A token mixer and then an MLP. Each reads the residual stream and adds its output to it.

    Most families have a norm before each of the two, and some have one after each, or both.

    Both of them state:

    - `name`, that of its module within the layer.
    - `linears()`, its matrix products by their modules' names, in the order of their parameters.
    - `input_readers`, all those that read its input. The norm quantizes for the first.
    - `saved_bytes()`, what it keeps of a token for the backward pass. Unless `bf16_inputs`, an element of a
      projection's input takes one byte.
    """

    mixer_norm: NormSpec | None
    mixer: MixerSpec
    mixer_output_norm: NormSpec | None = None
    mlp_norm: NormSpec | None
    mlp: MLPSpec
    mlp_output_norm: NormSpec | None = None
    residual_multiplier: float = 1.0

    def linears(self) -> dict[str, LinearSpec]:
        """By their names within the layer."""
        return {
            f"{sublayer.name}.{name}": linear
            for sublayer in (self.mixer, self.mlp)
            for name, linear in sublayer.linears().items()
        }

    def norm_readers(self) -> dict[str, list[str]]:
        """For each norm that linears read, those linears, all by their names within the layer."""
        return {
            norm.name: [f"{sublayer.name}.{name}" for name in sublayer.input_readers]
            for norm, sublayer in ((self.mixer_norm, self.mixer), (self.mlp_norm, self.mlp))
            if norm is not None
        }

    def saved_bytes(self, bf16_inputs: bool, recomputes_mlp: bool) -> int:
        saved = sum(sublayer.saved_bytes(bf16_inputs, recomputes_mlp) for sublayer in (self.mixer, self.mlp))
        # Each sublayer has counted the input of one norm.
        norms = (self.mixer_norm, self.mixer_output_norm, self.mlp_norm, self.mlp_output_norm)
        further_norms = sum(norm is not None for norm in norms) - 2
        return saved + further_norms * _BF16_BYTES * self.mixer.width
