"""From a run's checked inputs to its engine."""

import dataclasses

from fp4rl.models import Decoder, Source, load_model
from fp4rl.models.adapters.files import read_adapter
from fp4rl.models.adapters.frozen import bare_base
from fp4rl.models.files.static_scales import read_static_scales
from fp4rl.policy.masters import MasterWeights, NoisyWeights
from fp4rl.policy.ranks.replicas import ReplicatedAdapters
from fp4rl.policy.ranks.sharding import load_sharded
from fp4rl.policy.ranks.world import World
from fp4rl.policy.teacher import load_teacher
from fp4rl.sampler.stops import stop_texts
from fp4rl.train.config import TrainConfig
from fp4rl.train.loop.engine import Engine
from fp4rl.train.loop.inputs import Inputs


def load_masters(config: TrainConfig, inputs: Inputs, world: World) -> MasterWeights:
    return masters_from(inputs.origin, config, world)


def masters_from(source: Source, config: TrainConfig, world: World) -> MasterWeights:
    recipes, (device, backend) = config.recipes(), config.hardware()
    if world.is_distributed and not (config.lora_rank or source.adapter):
        return load_sharded(source.base, recipes, backend, world, config.weights)
    model = load_model(
        source, recipes[0], device, backend, storage=config.weights, lora=config.lora(), seed=config.seed
    )
    if config.sampler_noise:
        noisy = load_model(source, recipes[1], device, backend, storage=config.weights)
        return NoisyWeights(model, noisy, config.origin().base, config.sampler_noise, config.seed)
    masters = MasterWeights.sampling_in(recipes[1], model, config.weights)
    return ReplicatedAdapters(masters, world) if world.is_distributed else masters


def _start_over_the_same_base(config: TrainConfig, model: Decoder) -> Decoder:
    start = bare_base(model)
    if adapter := config.origin(weights=False).adapter:
        read_adapter(adapter, start)
    return start.requires_grad_(False)


def load_engine(config: TrainConfig, inputs: Inputs, world: World) -> Engine:
    reference = None
    # Before the masters, which choose their storage by the memory that is left.
    if config.kl_weight and not inputs.has_adapters:
        reference = load_model(
            config.origin(),
            config.recipes()[0],
            *config.hardware(),
            False,
            config.weights,
            trained_scales=False,
        )
    masters = load_masters(config, inputs, world)
    if config.kl_weight and inputs.has_adapters:
        reference = _start_over_the_same_base(config, masters.model)
    teacher = load_teacher(inputs.teacher, config) if inputs.teacher else None
    engine = Engine(masters, config, inputs.tokenizer.stop_ids, world, reference, teacher)
    engine.sampling = dataclasses.replace(
        engine.sampling, stop_texts=stop_texts(config.stop_texts(), inputs.tokenizer)
    )
    if engine.scales:
        read_static_scales(inputs.source, engine.model)
    return engine
