"""The decoder that learner and sampler share."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fp4rl.backends import Backend, Norm, PagedCache, Rotation, get_backend
from fp4rl.errors import UsageError
from fp4rl.models.config import ModelConfig
from fp4rl.models.layers import Gain, Layer, Pass
from fp4rl.models.naming import projection_names
from fp4rl.models.rotary import rotary_tables
from fp4rl.models.storage import WeightStorage, choose_storage
from fp4rl.nn import QuantizedLayer, sync_weights
from fp4rl.nn.activation import InputForm, normalize
from fp4rl.nn.vocabulary import Vocabulary
from fp4rl.recipes import BF16, RecipeLike, assign_recipes, get_recipe


class Decoder(torch.nn.Module):
    """Parameters are FP32 master weights. Passes read the quantized buffers that sync() writes.

    A new decoder's parameters are on the meta device: load_model() or randomize() fills them.
    """

    def __init__(
        self, config: ModelConfig, recipe: RecipeLike, device: torch.device, backend: Backend | None = None
    ) -> None:
        super().__init__()
        self.config, self.recipe, self.device = config, get_recipe(recipe), device
        self.backend = backend or get_backend("auto", device)
        self.version = 0
        """How many times the weights have been synced."""
        with torch.device("meta"):
            self.embed_tokens = Vocabulary(config.vocabulary, config.width, self.backend)
            self.layers = torch.nn.ModuleList(
                Layer(config, index, self.backend) for index in range(config.layers)
            )
            self.norm = Gain(config.width)
            self.lm_head = None if config.tied else Vocabulary(config.vocabulary, config.width, self.backend)
        self._assign_recipes()
        self._check_exactness()
        self.backend.check_attention(config.heads, self.recipe.kv_cache == "fp8", device)
        self.cos, self.sin = rotary_tables(config, device)

    def _assign_recipes(self) -> None:
        parts = {name: projection_names(name, layer) for name, layer in self.quantized_layers()}
        assigned = assign_recipes(self.recipe, [part for names in parts.values() for part in names])
        for name, layer in self.quantized_layers():
            layer.accumulates_in_place = True
            recipes = {assigned[part] for part in parts[name]}
            if len(recipes) > 1:
                raise UsageError(
                    f"recipe.overrides gives {', '.join(parts[name])} different recipes, but they are one fused "
                    "projection with one outer scale. Match all of them or none."
                )
            if recipes:
                layer.configure(recipes.pop(), self.backend, parts[name][0])

    def _check_exactness(self) -> None:
        if self.backend.exact and (obstacle := self.recipe.obstacle_to_exactness):
            raise UsageError(
                f"recipe {self.recipe.name!r} cannot run in exact mode: {obstacle}. Add --no-exact."
            )

    def quantized_layers(self) -> Iterator[tuple[str, QuantizedLayer]]:
        return ((name, layer) for name, layer in self.named_modules() if isinstance(layer, QuantizedLayer))

    @property
    def head(self) -> Vocabulary:
        return self.lm_head or self.embed_tokens

    def weight_bytes(self) -> int:
        """What the quantized buffers hold, the BF16 embedding and head included."""
        return sum(layer.quantized_weight().stored_bytes for _, layer in self.quantized_layers())

    def set_parameter(self, name: str, master: Tensor, trainable: bool = True) -> None:
        """Install one FP32 tensor. Unless `trainable`, a matrix is quantized and its master dropped."""
        owner, _, leaf = name.rpartition(".")
        module = self.get_submodule(owner)
        if isinstance(module, QuantizedLayer) and leaf == "weight":
            module.sync(master=master)
            master = master if trainable else master.to("meta")
        setattr(module, leaf, torch.nn.Parameter(master, requires_grad=trainable))

    def random_masters(self, seed: int, deviation: float = 0.02) -> Iterator[tuple[str, Tensor]]:
        generator = torch.Generator(self.device).manual_seed(seed)
        for name, parameter in list(self.named_parameters()):
            master = torch.empty_like(parameter, device=self.device)
            if master.dim() > 1:
                master.normal_(std=deviation, generator=generator)
            else:
                master.fill_(0.0 if name.endswith("bias") else 1.0)
            yield name, master

    def randomize(
        self, seed: int, deviation: float = 0.02, trainable: bool = True, storage: WeightStorage = "auto"
    ) -> "Decoder":
        choose_storage(self, storage, trainable)
        for name, master in self.random_masters(seed, deviation):
            self.set_parameter(name, master, trainable)
        return self

    def twin(
        self, recipe: RecipeLike, backend: Backend | None = None, storage: WeightStorage = "auto"
    ) -> "Decoder":
        """A decoder in another precision that reads the same master weights. Sync each of them."""
        twin = Decoder(self.config, recipe, self.device, backend or self.backend)
        choose_storage(twin, storage, trainable=False)
        twin.load_state_dict(self.state_dict(keep_vars=True), assign=True)
        sync_weights(twin)
        twin.version = self.version
        return twin

    def sync(self) -> Tensor:
        """Quantize the master weights in place. Returns the share of the held FP4 codes that changed."""
        changed = torch.zeros((), dtype=torch.int64, device=self.device)
        sync_weights(self, changed)
        self.version += 1
        codes = [layer.quantized_weight().codes for _, layer in self.quantized_layers()]
        return changed.double() / max(2 * sum(part.numel() for part in codes if part is not None), 1)

    def new_cache(self) -> PagedCache:
        return PagedCache(self.config.layers, self.config.heads, self.recipe.kv_cache, self.device)

    def forward(self, tokens: Tensor, step: Pass) -> Tensor:
        """BF16 hidden states [tokens, width], ready for the head."""
        config = self.config
        rounds = self.backend.exact and self.recipe.kv_cache == "fp8"
        rotation = Rotation(step.batch.positions, self.cos, self.sin, None, None, config.norm_eps, rounds)
        update, stream = self.embed_tokens.embed(tokens), None
        if config.embedding_multiplier != 1:
            update = update * config.embedding_multiplier
        for layer in self.layers:
            if step.recompute == "layers":
                update, stream = checkpoint(layer, update, stream, rotation, step, use_reentrant=False)
            else:
                update, stream = layer(update, stream, rotation, step)
        norm = Norm(self.norm.weight, None, config.norm_eps)
        return normalize(update, stream, norm, InputForm(BF16, False, True), self.backend)[0].handle

    def effective_temperature(self, temperature: float) -> float:
        """What the head's raw logits are divided by."""
        return temperature * self.config.logits_divisor
