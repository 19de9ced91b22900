"""The decoder that learner and sampler share."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal, Self, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fp4rl.backends import AddressTable, Backend, DecodeBatch, PackedLayout, PagedCache, get_backend
from fp4rl.backends.memory import free_bytes
from fp4rl.errors import UsageError
from fp4rl.formats.nvfp4 import checked_moments
from fp4rl.models.adapters.lora import LoRA, empty_adapters
from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.files.carried import Carried
from fp4rl.models.files.identity import Base
from fp4rl.models.files.naming import projection_names
from fp4rl.models.network.attention import Attention, share_rotary_tables
from fp4rl.models.network.block import Layer, Mixer, check_kernels
from fp4rl.models.network.delta_net import Convolution
from fp4rl.models.network.layers import UNQUANTIZED, RMSNorm, build_norm
from fp4rl.models.network.passes import Pass
from fp4rl.nn import QuantizedLayer, sync_weights
from fp4rl.nn.adapter import ADAPTER_MODULE, Adapter
from fp4rl.nn.vocabulary import Vocabulary
from fp4rl.recipes import RecipeLike, assign_recipes, get_recipe

WeightStorage = Literal["auto", "packed", "expanded"]
"""Which forms of the 4-bit weights are kept. The choice changes speed and memory, never a result."""

# What one parameter takes.
PACKED_BYTES = 9 / 16
MASTER_BYTES = 4
GRADIENT_BYTES = 4
ADAM_BYTES = 8

# Without packed forms, one matrix in this many keeps its own, so that changed codes can still be counted.
# It shares no factor with the four matrices of a layer, so each kind is among them.
_SAMPLED_ONE_IN = 17


class Decoder(torch.nn.Module):
    """Parameters are FP32 master weights. Passes read the quantized buffers that sync() writes.

    A new decoder's parameters are on the meta device: load_model() or randomize() fills them.
    """

    def __init__(
        self, config: ModelConfig, recipe: RecipeLike, device: torch.device, backend: Backend | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.recipe = get_recipe(recipe)
        self.device = device
        self.backend = backend or get_backend("auto", device)
        self.lora: LoRA | None = None
        self.base: Base | None = None
        """Where the frozen weights under the adapters were read from."""
        self.drafter_file: Path | None = None
        """A drafter that was saved with the model, for its samplers to start from."""
        self.carried = Carried()
        self.lost_fp8_cores = 0
        """How many projections hold a checkpoint's codes whose scales keep them off the recipe's FP8 cores."""
        self.key_means: Tensor | None = None
        """FP32, from set_key_means(), if the model is calibrated. Only an NVFP4 cache reads them."""
        with torch.device("meta"):
            self.embed_tokens = Vocabulary(config.vocabulary, config.width, self.backend)
            self.layers = torch.nn.ModuleList(
                Layer(spec, index, self.recipe.kv_cache, self.backend)
                for index, spec in enumerate(config.layers)
            )
            self.norm = build_norm(config.final_norm)
            self.lm_head = None if config.tied else Vocabulary(config.vocabulary, config.width, self.backend)
        self._assign_recipes()
        self._check_exactness()
        check_kernels(config.layers, self.recipe.kv_cache, self.backend, device)
        share_rotary_tables(self.attentions(), config.max_positions, device)

    def _assign_recipes(self) -> None:
        for _, layer in self.quantized_layers():
            layer.store.accumulates_in_place = True
        parts = {name: projection_names(self.config, name) for name in self.config.projections}
        assigned = assign_recipes(self.recipe, [part for names in parts.values() for part in names])
        for name, layer in self.projections().items():
            recipes = {assigned[part] for part in parts[name]}
            if len(recipes) > 1:
                raise UsageError(
                    f"recipe.overrides gives {', '.join(parts[name])} different recipes, but they are one fused "
                    "projection with one outer scale. Match all of them or none."
                )
            layer.configure(recipes.pop(), self.backend, parts[name][0])

    def _check_exactness(self) -> None:
        if self.backend.exact and (obstacle := self.recipe.obstacle_to_exactness):
            raise UsageError(
                f"recipe {self.recipe.name!r} cannot run in exact mode: {obstacle}. Add --no-exact."
            )

    def attentions(self) -> list[Attention]:
        """The mixers that attend, in order."""
        return [module for module in self.layers.modules() if isinstance(module, Attention)]

    def quantized_layers(self) -> Iterator[tuple[str, QuantizedLayer]]:
        return ((name, layer) for name, layer in self.named_modules() if isinstance(layer, QuantizedLayer))

    def projections(self) -> dict[str, QuantizedLayer]:
        """The layers that a recipe can quantize: all but the embedding, the head and the routers."""
        return {name: layer for name, layer in self.quantized_layers() if name in self.config.projections}

    def adapters(self) -> dict[str, Adapter]:
        return {name: layer.low_rank for name, layer in self.projections().items() if layer.low_rank}

    def set_adapters(self, lora: LoRA | None, adapters: Mapping[str, Adapter]) -> None:
        self.lora = lora
        for name, layer in self.projections().items():
            layer.set_adapter(adapters.get(name))

    def add_adapters(self, lora: LoRA, seed: int = 0) -> "Decoder":
        """New ones, which change nothing until they are trained. The weights must be frozen."""
        adapters = empty_adapters(self.config, self.projections(), lora, self.device)
        generator = torch.Generator().manual_seed(seed)
        for adapter in adapters.values():
            bound = adapter.a.shape[-1] ** -0.5
            drawn = torch.empty(adapter.a.shape).uniform_(-bound, bound, generator=generator)
            adapter.a.detach().copy_(drawn)
            adapter.sync()
        self.set_adapters(lora, adapters)
        return self

    def adapter_parameters(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.named_parameters() if ADAPTER_MODULE in name}

    def base_parameters(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.named_parameters() if ADAPTER_MODULE not in name}

    @property
    def has_nvfp4_weights(self) -> bool:
        return any(layer.recipe.weight.format == "nvfp4" for layer in self.projections().values())

    def input_moments(self) -> dict[str, Tensor]:
        """By projection. Empty unless the model is calibrated."""
        held = {name: layer.store.input_moments for name, layer in self.projections().items()}
        return {name: moments for name, moments in held.items() if moments is not None}

    def set_input_moments(self, moments: Mapping[str, Tensor]) -> None:
        """For every projection, or for none. They choose the block scales from the next sync on."""
        layers = self.projections()
        if moments and (odd := sorted(layers.keys() ^ moments.keys())):
            if odd[0] in layers:
                raise UsageError(f"{odd[0]} has no moments.")
            raise UsageError(f"{odd[0]} has moments, but is no projection of this model.")
        checked = {}
        for name, given in moments.items():
            *experts, _, inputs = layers[name].weight.shape
            checked[name] = checked_moments(given, (*experts, inputs), name).to(self.device)
        for name, layer in layers.items():
            layer.store.input_moments = checked.get(name)

    def set_key_means(self, means: Tensor | None) -> None:
        if means is not None:
            shape = self.config.key_means_shape
            if means.shape != shape or not means.isfinite().all():
                raise UsageError(
                    f"key_means has shape {tuple(means.shape)}, but must be finite, with shape {shape}."
                )
            means = means.detach().to(self.device, torch.float32).contiguous()
        self.key_means = means
        for row, mixer in enumerate(self.attentions()):
            mixer.key_means = None if means is None else mixer.key_means_in(means[row])

    def calibrate_like(self, other: "Decoder") -> None:
        self.set_input_moments(other.input_moments())
        self.set_key_means(other.key_means)

    @property
    def head(self) -> Vocabulary:
        return self.lm_head or self.embed_tokens

    def weight_bytes(self) -> int:
        """What the quantized buffers hold, the BF16 embedding and head included."""
        return sum(layer.quantized_weight().stored_bytes for _, layer in self.quantized_layers())

    def expanded_bytes(self, layer: QuantizedLayer) -> int:
        """What a layer's weight takes in the form that this backend multiplies."""
        in_e4m3 = self.backend.expands_to_e4m3 and layer.recipe.weight.fits_e4m3
        return layer.weight.numel() * (1 if in_e4m3 else 2)

    def choose_storage(self, storage: WeightStorage, trainable: bool, ranks: int = 1) -> None:
        """Call before the weights are installed. `auto` keeps both forms while memory is plentiful."""
        layers = [layer for _, layer in self.quantized_layers() if layer.recipe.weight.format == "nvfp4"]
        if storage == "auto" and self.device.type == "cuda":
            storage = self._affordable_storage(layers, trainable, ranks)
        elif storage == "auto" and self.lora:
            storage = "packed"
        for index, layer in enumerate(layers):
            is_sampled = storage == "expanded" and index % _SAMPLED_ONE_IN == 0
            layer.store.forms = "both" if storage == "auto" or is_sampled else storage

    def _affordable_storage(self, layers: list[QuantizedLayer], trainable: bool, ranks: int) -> WeightStorage:
        expanded = sum(map(self.expanded_bytes, layers))
        packed = sum(layer.weight.numel() for layer in layers) * PACKED_BYTES
        spare = free_bytes(self.device)
        if self.lora:
            # Adapters are chosen to save memory. But a pass of many rows would expand packed weights every time.
            return "auto" if expanded <= spare / 8 else "packed"
        if trainable:
            parameters = sum(parameter.numel() for parameter in self.parameters())
            spare -= (MASTER_BYTES + GRADIENT_BYTES + ADAM_BYTES) * parameters // ranks
        if expanded > (spare - packed) / 3:
            return "packed"
        if packed > spare / 20 and self.config.experts is None:
            return "expanded"
        return "auto"

    def set_parameter(self, name: str, master: Tensor, trainable: bool = True) -> None:
        """Install one FP32 tensor. Unless `trainable`, a matrix is quantized and its master dropped."""
        owner, _, leaf = name.rpartition(".")
        module = self.get_submodule(owner)
        setattr(module, leaf, torch.nn.Parameter(master, requires_grad=trainable))
        if isinstance(module, QuantizedLayer) and leaf == "weight":
            module.sync()
            if not trainable:
                module.drop_master()

    @torch.no_grad()
    def overwrite_frozen(self, name: str, master: Tensor) -> None:
        """Replace one of a loaded model's frozen tensors, from FP32. A matrix is quantized in place."""
        owner, _, leaf = name.rpartition(".")
        module = self.get_submodule(owner)
        if isinstance(module, QuantizedLayer) and leaf == "weight":
            module.sync(master=master)
        else:
            self.get_parameter(name).copy_(master)

    def random_masters(self, seed: int, deviation: float = 0.02) -> Iterator[tuple[str, Tensor]]:
        generator = torch.Generator(self.device).manual_seed(seed)
        for name, parameter in list(self.named_parameters()):
            master = torch.empty_like(parameter, device=self.device)
            owner = self.get_submodule(name.rpartition(".")[0])
            if master.dim() > 1:
                master.normal_(std=deviation, generator=generator)
            elif isinstance(owner, RMSNorm):
                master.fill_(1 - owner.gain_offset)
            elif isinstance(owner, Convolution):
                master.normal_(std=0.5, generator=generator)
            elif name.endswith("A_log"):
                # Heads that remember from a few tokens to hundreds.
                master.uniform_(-6, -1, generator=generator)
            else:
                master.zero_()
            yield name, master

    def randomize(
        self, seed: int, deviation: float = 0.02, trainable: bool = True, storage: WeightStorage = "auto"
    ) -> "Decoder":
        self.choose_storage(storage, trainable)
        for name, master in self.random_masters(seed, deviation):
            self.set_parameter(name, master, trainable)
        return self

    def twin(
        self,
        recipe: RecipeLike,
        backend: Backend | None = None,
        storage: WeightStorage = "auto",
        sync: bool = True,
    ) -> "Decoder":
        """A decoder in another precision that reads the same master weights. Sync each of them.

        Without `sync`, the twin holds no weights until its first one, and converts each master as it reads it.
        """
        self.require_masters("a second precision")
        twin = Decoder(self.config, recipe, self.device, backend or self.backend)
        twin.choose_storage(storage, trainable=False)
        twin.load_state_dict(self.state_dict(keep_vars=True), assign=True)
        for (_, ours), (_, theirs) in zip(self.quantized_layers(), twin.quantized_layers(), strict=True):
            theirs.store.replacements = ours.store.replacements
        twin.calibrate_like(self)
        twin.drafter_file = self.drafter_file
        twin.carried = self.carried
        if sync:
            sync_weights(twin)
        return twin

    def master_parameters(self) -> dict[str, Tensor]:
        """What training changes: the adapters if there are any, or else every weight that has a master."""
        return self.adapter_parameters() or {
            name: parameter for name, parameter in self.named_parameters() if not parameter.is_meta
        }

    def require_masters(self, purpose: str) -> None:
        fix = "Merge its adapter with `fp4rl export --merge`" if self.lora else "Load it with trainable=True"
        for name, layer in self.quantized_layers():
            if not layer.has_master:
                raise UsageError(f"{name} has no master weight, but {purpose} needs one. {fix}.")

    def changing_codes(self) -> list[Tensor]:
        """The packed FP4 codes that a sync writes."""
        held = (layer.store.buffers for _, layer in self.quantized_layers() if layer.has_master)
        return [buffers.codes for buffers in held if buffers is not None and buffers.codes is not None]

    def sync(self) -> Tensor:
        """Quantize the master weights in place. Returns the share of changing_codes() that changed."""
        changed = torch.zeros((), dtype=torch.int64, device=self.device)
        sync_weights(self, changed)
        return changed.double() / max(2 * sum(codes.numel() for codes in self.changing_codes()), 1)

    def set_backend(self, backend: Backend) -> None:
        for module in self.modules():
            if isinstance(module, QuantizedLayer):
                module.store.backend_choice = backend
            elif hasattr(module, "backend"):
                module.backend = backend  # type: ignore[assignment]

    @contextlib.contextmanager
    def using(self, backend: Backend) -> Iterator[None]:
        """For a backend that wraps this one. A CUDA graph's replay calls neither backends nor hooks."""
        own = self.backend
        self.set_backend(backend)
        try:
            yield
        finally:
            self.set_backend(own)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """On another device, the model takes that device's automatic backend."""
        probe = torch.empty(0, device=self.device)
        device = fn(probe).device
        if device != probe.device:
            backend = get_backend("auto", device, self.backend.exact)
            check_kernels(self.config.layers, self.recipe.kv_cache, backend, device)
            self.set_backend(backend)
            self.device = device
            share_rotary_tables(self.attentions(), self.config.max_positions, device)
            self.set_key_means(self.key_means)
        return super()._apply(fn, recurse)

    def new_cache(self, *others: Mixer) -> PagedCache:
        """An empty one, for which each mixer makes its own part. `others` are numbered after the layers."""
        mixers = [*(cast(Layer, layer).mixer for layer in self.layers), *others]
        table = AddressTable(len(mixers), self.device)
        return PagedCache([mixer.new_cache(table) for mixer in mixers], table)

    def _check_length(self, layout: PackedLayout) -> None:
        real = (segment for segment in layout.segments if segment.start < layout.rows - layout.padding)
        longest = max((segment.prefix_length + segment.length for segment in real), default=0)
        if longest > self.config.max_positions:
            raise UsageError(f"a sequence takes {longest} positions. {self.config.position_bound}")

    def enter(self, tokens: Tensor, step: Pass) -> Tensor:
        """The first layer's input."""
        if self.config.position_bound and isinstance(step.batch, PackedLayout):
            self._check_length(step.batch)
        embedded: Tensor = self.embed_tokens(tokens)
        multiplier = self.config.embedding_multiplier
        return embedded if multiplier == 1 else embedded * multiplier

    def leave(self, update: Tensor, stream: Tensor | None) -> Tensor:
        return self.norm(update, stream, UNQUANTIZED, self.backend)[0].handle

    def forward(self, tokens: Tensor, step: Pass) -> Tensor:
        """BF16 hidden states [tokens, width], ready for the head."""
        update = self.enter(tokens, step)
        stream = None
        for index, layer in enumerate(self.layers):
            if step.recompute == "layers":
                update, stream = checkpoint(layer, update, stream, step, use_reentrant=False)
            else:
                update, stream = layer(update, stream, step)
            if index == len(self.layers) // 2 and isinstance(step.batch, DecodeBatch):
                step.middle_stream = stream
        return self.leave(update, stream)

    def effective_temperature(self, temperature: float) -> float:
        """What the head's raw logits are divided by."""
        return temperature * self.config.logits_divisor
