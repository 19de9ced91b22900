"""Master weights split among ranks, each of which runs a whole quantized replica."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends import Backend, Quantized
from fp4rl.errors import UsageError
from fp4rl.formats.elements import E4M3
from fp4rl.formats.outer_scale import outer_amax
from fp4rl.formats.scale_rules import BLOCK
from fp4rl.learner.memory import missing_gradient_bytes
from fp4rl.models import Decoder
from fp4rl.models.files.calibration import read_calibration
from fp4rl.models.files.carried import Carried
from fp4rl.models.files.drafter import find_drafter
from fp4rl.models.files.nvfp4 import open_weights
from fp4rl.models.files.parameters import config_of_weights, read_parameters, refuse_unused_tensors
from fp4rl.models.network.decoder import WeightStorage
from fp4rl.nn import QuantizedLayer
from fp4rl.nn.store import WeightStore
from fp4rl.nn.vocabulary import LOGITS_BYTES
from fp4rl.policy.masters import MasterWeights
from fp4rl.policy.ranks.world import World
from fp4rl.recipes import Recipe

_VOCABULARY = ("embed_tokens.", "lm_head.")


def shard_length(shape: Sequence[int], ranks: int) -> int:
    """Matrices split by rows, in runs of 16 so that no tile is cut, and stacks of experts by whole experts."""
    unit = BLOCK if len(shape) == 2 else 1
    return -(-shape[0] // (unit * ranks)) * unit


def whole_gradient_bytes(model: Decoder) -> int:
    """What a rank holds unreduced during a backward pass: the vocabulary's gradients, and two layers'."""
    widest = max(sum(p.numel() for p in layer.parameters()) for layer in model.layers)
    vocabulary = sum(head.weight.numel() for head in {model.embed_tokens, model.head})
    # The layers' gradients take the place of the logits, which are gone by then.
    return 4 * vocabulary + max(2 * 4 * widest - LOGITS_BYTES, 0)


def _padded(tensor: Tensor, length: int) -> Tensor:
    missing = length - len(tensor)
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor


def _weight_stand_in(layer: QuantizedLayer, master: Tensor) -> torch.nn.Parameter:
    """It collects the layer's gradient. It has memory, in BF16, only if the backward pass reads originals."""
    if layer.recipe.dgrad_weight.source != "original":
        return torch.nn.Parameter(master.new_zeros(()).expand(master.shape))
    original = torch.nn.Parameter(master.bfloat16())
    original.grad_dtype = torch.float32
    return original


class _GatheringStore(WeightStore):
    """Holds nothing: each read fetches the whole weight."""

    def read(self, master: Tensor) -> Quantized:
        assert self.gather is not None
        return self.gather(self)


class ShardedWeights(MasterWeights):
    """Matrices are sharded, with zeros as padding. Vectors are small, and every rank updates its own copy."""

    def __init__(
        self,
        models: Sequence[Decoder],
        masters: Iterable[tuple[str, Tensor]],
        world: World,
        storage: WeightStorage,
    ) -> None:
        """`models` are the learner's empty decoder and, if it differs, the sampler's."""
        super().__init__(models[0], models[-1], world)
        self._lengths = {name: len(p) for name, p in self.model.named_parameters() if p.dim() > 1}
        self._maxima: dict[str, Tensor] = {}
        for model in models:
            model.choose_storage(storage, trainable=model is self.model, ranks=world.size)
        for name, master in masters:
            self.parameters[name] = torch.nn.Parameter(self.part(name, master))
            for model in models:
                self._install(model, name, master)
        self._rounds = 0
        self._travelling: list[tuple[Tensor, Callable[[], Tensor]]] = []
        self.model.register_forward_pre_hook(self._announce_pass)
        for index, layer in enumerate(self.model.layers):
            layer.register_forward_pre_hook(
                functools.partial(self._reduce_after_backward, f"layers.{index}.")
            )

    def _install(self, model: Decoder, name: str, master: Tensor) -> None:
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        if name not in self._lengths:
            setattr(module, leaf, self.parameters[name])
            return
        assert isinstance(module, QuantizedLayer)
        module.sync(master=master)
        module.store.gather = functools.partial(self._quantize_and_gather, name)
        if model is self.model:
            module.weight = _weight_stand_in(module, master)

    def part(self, name: str, whole: Tensor) -> Tensor:
        if name not in self._lengths:
            return whole
        length = shard_length(whole.shape, self.world.size)
        return _padded(whole[self.world.rank * length :][:length], length).clone()

    def _gathered(self, name: str, part: Tensor, purpose: str) -> Tensor:
        return self.world.gather(part.detach(), purpose).flatten(0, 1)[: self._lengths[name]]

    def whole(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, part in tensors:
            yield name, self._gathered(name, part, "checkpoint") if name in self._lengths else part

    def in_bf16(self) -> Decoder:
        """Every product gathers its weight, so all ranks must run the same passes."""
        model = Decoder(self.model.config, "bf16", self.model.device, self.model.backend)

        def gather(name: str, _: WeightStore) -> Quantized:
            return Quantized(self._gathered(name, self.parameters[name].bfloat16(), "kl"))

        for name in self.parameters.keys() - self._lengths.keys():
            self._install(model, name, self.parameters[name])
        for name, layer in model.quantized_layers():
            fetch = functools.partial(gather, f"{name}.weight")
            layer.store = _GatheringStore(layer.recipe, model.backend, gather=fetch)
        return model

    def _announce_pass(self, *_: Any) -> None:
        if torch.is_grad_enabled():
            self._finish_reducing()
            self.world.any(True)
            self._rounds += 1

    def _reduce_after_backward(self, prefix: str, layer: Any, inputs: tuple[Any, ...]) -> None:
        """A layer's input gets its gradient last, so no rank holds more than two layers' whole gradients."""

        def reduce(_: Tensor) -> None:
            # Recomputation runs this hook's registration twice.
            if layer.has_gradients():
                self._reduce(prefix)

        if inputs[0].requires_grad:
            inputs[0].register_hook(reduce)

    def _reduce(self, *prefixes: str) -> None:
        """These gradients travel while the next layer's are computed."""
        self._finish_reducing()
        for name in (name for name in self._lengths if name.startswith(prefixes)):
            stand_in = self.model.get_parameter(name)
            shard = self.parameters[name]
            whole = shard.new_zeros(stand_in.shape) if stand_in.grad is None else stand_in.grad.contiguous()
            stand_in.grad = None
            padded = _padded(whole, len(shard) * self.world.size)
            self._travelling.append((shard, self.world.start_scattered_sum(padded, "gradients")))

    def _finish_reducing(self) -> None:
        while self._travelling:
            shard, finish = self._travelling.pop(0)
            # A view would keep the whole gradient alive.
            shard.grad = finish().clone() if shard.grad is None else shard.grad.add_(finish())

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        self._rounds = 0
        yield
        # A rank with fewer micro-batches than another, or with none, adds zeros until all are done.
        while self.world.any(False):
            self._rounds += 1
            for index in reversed(range(len(self.model.layers))):
                self._reduce(f"layers.{index}.")
        if self._rounds:
            self._reduce(*_VOCABULARY)
            self._finish_reducing()
            vectors = [p for name, p in self.parameters.items() if name not in self._lengths]
            flat = torch.cat([torch.zeros_like(p) if p.grad is None else p.grad for p in vectors])
            parts = self.world.sum(flat, "gradients").split(list(map(len, vectors)))
            for vector, gradient in zip(vectors, parts, strict=True):
                vector.grad = gradient.clone()

    def gradient_bytes(self) -> int:
        # The vocabulary's shards get theirs last, when the activations are gone.
        shards = (p for name, p in self.parameters.items() if not name.startswith(_VOCABULARY))
        return missing_gradient_bytes(shards) + whole_gradient_bytes(self.model)

    def gradient_norm(self) -> Tensor | None:
        if not self._rounds:
            return None
        counted = [
            p.grad for name, p in self.parameters.items() if name in self._lengths or self.world.is_writer
        ]
        squared = (
            torch.nn.utils.get_total_norm([grad for grad in counted if grad is not None]).double().square()
        )
        return self.world.sum(squared.view(1), "control")[0].sqrt().float()

    @torch.no_grad()
    def sync(self, learner_only: bool = False) -> Tensor:
        matrices = [name for name in self._lengths if self.parameters[name].dim() == 2]
        own = torch.cat([outer_amax(self.parameters[name], "tensor") for name in matrices])
        self._maxima = dict(zip(matrices, self.world.gather(own, "sync").amax(0).split(1), strict=True))
        for module, layer in self.model.quantized_layers():
            if layer.recipe.dgrad_weight.source == "original":
                name = f"{module}.weight"
                layer.weight.copy_(self._gathered(name, self.parameters[name].bfloat16(), "sync"))
        try:
            return super().sync(learner_only)
        finally:
            self._maxima = {}

    def _quantize_and_gather(self, name: str, store: WeightStore) -> Quantized:
        if not self._maxima or (held := store.buffers) is None:
            raise UsageError(
                f"{name} is sharded, so only all ranks together can sync it. Call Policy.sync()."
            )
        operand = store.recipe.weight
        amax = self._maxima.get(name) if operand.has_outer_scale and operand.outer == "tensor" else None
        moments = store.input_moments
        if moments is not None and moments.dim() == 2:
            moments = self.part(name, moments[:, None])[:, 0]
        part = store.quantize(self.parameters[name].detach(), pack=True, amax=amax, moments=moments)
        scale, maximum = part.scale, part.amax
        # Without one maximum for the whole matrix, each rank has the outer scales of its own rows or experts.
        if amax is None and scale is not None:
            scale = self._gathered(name, scale, "sync")
        if amax is None and maximum is not None:
            maximum = self._gathered(name, maximum, "sync")
        if part.codes is None or part.block_scales is None:
            values = part.expanded.to(E4M3) if operand.format == "fp8" else part.expanded
            return Quantized(self._gathered(name, values, "sync"), scale, amax=maximum)
        codes = self._gathered(name, part.codes, "sync")
        block_scales = self._gathered(name, part.block_scales, "sync")
        whole = Quantized(held.expanded.to("meta"), scale, codes, block_scales, maximum)
        return whole._replace(values=self.model.backend.expand(whole)) if held.is_expanded else whole


def load_sharded(
    folder: Path, recipes: Sequence[Recipe], backend: Backend, world: World, storage: WeightStorage
) -> ShardedWeights:
    """`recipes` are the learner's and the sampler's. Tensors are read one at a time."""
    config = config_of_weights(folder)
    reader = open_weights(folder)
    models = [Decoder(config, recipe, world.device, backend) for recipe in dict.fromkeys(recipes)]
    refuse_unused_tensors(reader, models[0])
    carried = Carried.read(reader)
    for model in models:
        model.carried = carried
        read_calibration(folder, model)
        model.drafter_file = find_drafter(folder)
    return ShardedWeights(models, read_parameters(reader, models[0]), world, storage)
