"""From a policy's settings to its loaded models."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from fp4rl.backends import get_backend
from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError, require_setting, required
from fp4rl.learner import Recording
from fp4rl.models import Decoder, Source, load_model, locate
from fp4rl.models.adapters.files import read_adapter
from fp4rl.models.adapters.frozen import bare_base
from fp4rl.models.automatic import name_of_stored
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.models.files.hub import holds_adapter
from fp4rl.models.files.source import names_adapter
from fp4rl.models.files.static_scales import SCALES_FILE, read_static_scales
from fp4rl.models.settings import ModelSettings
from fp4rl.policy.checkpoints import require_resumable, require_whole_checkpoint
from fp4rl.policy.masters import MasterWeights, NoisyWeights
from fp4rl.policy.ranks.replicas import ReplicatedAdapters
from fp4rl.policy.ranks.sharding import load_sharded
from fp4rl.policy.ranks.world import World, is_launched_by_torchrun
from fp4rl.policy.settings import PolicySettings


class Models(NamedTuple):
    """What a Policy is made of. A caller that has loaded or built these gives them in place of a name."""

    masters: MasterWeights
    tokenizer: Tokenizer | None = None
    """Without one, prompts must be ids, and every response runs to its length limit."""
    reference: Decoder | None = None
    """The starting model, for a KL penalty."""
    teacher: Decoder | Recording | None = None


def checkpoint_source(settings: ModelSettings, checkpoint: Path, weights: bool = True) -> Source:
    """Where a checkpoint's weights lie. If the base of its adapters has moved, the settings' model names it."""
    if not holds_adapter(checkpoint):
        return locate(checkpoint)
    model = settings.model
    names_the_base = model and Path(model).expanduser().is_dir() and not names_adapter(model)
    source = locate(model if names_the_base else None, checkpoint, weights)
    return source._replace(needs_own_base=True)


def find_teacher(name: str, student: Tokenizer, weights: bool = True) -> Source:
    """A teacher with another vocabulary is refused before its weights are fetched."""
    try:
        source = locate(name, weights=False)
    except UsageError as error:
        raise UsageError(str(error).replace("model is", "teacher is", 1)) from None
    ours = student.inner.get_vocab()
    theirs = source.load_tokenizer().inner.get_vocab()
    if differing := set(ours.items()) ^ set(theirs.items()):
        token, _ = min(differing, key=lambda entry: (entry[1], entry[0]))
        raise UsageError(
            f"teacher is {name!r}, but its vocabulary ({len(theirs):,} tokens) is not the model's ({len(ours):,}): "
            f"{token!r} has the id {theirs.get(token)} there and {ours.get(token)} here. Use a teacher with the "
            "same tokenizer."
        )
    return locate(name, weights=weights)


def load_teacher(source: Source, settings: ModelSettings) -> Decoder:
    """In BF16, and outside exact mode, since it has no gap to close."""
    device, _ = settings.hardware()
    backend = get_backend(settings.backend, device, exact=False)
    return load_model(source, "bf16", device, backend, trainable=False)


def load_reference(settings: PolicySettings) -> Decoder:
    """The starting model, frozen, in the learner's recipe."""
    device, backend = settings.hardware()
    recipe, _ = settings.recipes()
    return load_model(
        settings.origin(),
        recipe,
        device,
        backend,
        trainable=False,
        storage=settings.weights,
        trained_scales=False,
    )


def _reference_over_the_same_base(settings: PolicySettings, model: Decoder) -> Decoder:
    reference = bare_base(model)
    if adapter := settings.origin(weights=False).adapter:
        read_adapter(adapter, reference)
    return reference.requires_grad_(False)


def _load_masters(
    settings: PolicySettings, source: Source, world: World, has_adapters: bool
) -> MasterWeights:
    learner_recipe, sampler_recipe = settings.recipes()
    device, backend = settings.hardware()
    storage = settings.weights
    if world.is_distributed and not has_adapters:
        return load_sharded(source.base, [learner_recipe, sampler_recipe], backend, world, storage)
    model = load_model(
        source, learner_recipe, device, backend, storage=storage, lora=settings.lora(), seed=settings.seed
    )
    if settings.sampler_noise:
        noisy = load_model(source, sampler_recipe, device, backend, storage=storage)
        return NoisyWeights(model, noisy, settings.origin().base, settings.sampler_noise, settings.seed)
    masters = MasterWeights.sampling_in(sampler_recipe, model, storage)
    return ReplicatedAdapters(masters, world) if world.is_distributed else masters


def load_models(
    settings: PolicySettings,
    source: Source,
    tokenizer: Tokenizer,
    world: World,
    teacher: Source | None = None,
) -> Models:
    """`source` has the weights to train: the settings' own model, or a checkpoint of it."""
    has_adapters = bool(settings.lora_rank or source.adapter)
    if has_adapters:
        require_setting(settings, "sampler_noise", not settings.sampler_noise, "be 0 with adapters")
    reference = None
    # Before the masters, which choose their storage by the memory that is left.
    if settings.kl_weight and not has_adapters:
        reference = load_reference(settings)
    masters = _load_masters(settings, source, world, has_adapters)
    if settings.kl_weight and has_adapters:
        reference = _reference_over_the_same_base(settings, masters.model)
    if settings.static_scales:
        read_static_scales(source.files, masters.model)
    return Models(masters, tokenizer, reference, load_teacher(teacher, settings) if teacher else None)


def chosen_settings(settings: PolicySettings, checkpoint: Path | None) -> PolicySettings:
    """What is left open follows from the checkpoint that is resumed, or else from the model."""
    if is_launched_by_torchrun():
        raise UsageError("a Policy runs in one process. Start it without torchrun, or use Trainer.")
    if checkpoint is None:
        required("model", settings.model or settings.adapter)
        return settings.chosen()
    require_whole_checkpoint(checkpoint)
    saved = stored_recipe(checkpoint)
    if saved and settings.recipe == "auto":
        # A checkpoint holds the sampler's recipe alone.
        recipe = settings.chosen().recipe if settings.sampler_recipe else name_of_stored(saved)
        settings = dataclasses.replace(settings, recipe=recipe)
    if saved and settings.kv_cache is None:
        settings = dataclasses.replace(settings, kv_cache=saved.kv_cache)
    if settings.static_scales is None:
        settings = dataclasses.replace(settings, static_scales=(checkpoint / SCALES_FILE).exists())
    return settings


def load_named_models(settings: PolicySettings, checkpoint: Path | None) -> Models:
    """For a program that gave a Policy no more than its settings."""
    if checkpoint is None:
        source = settings.origin()
    else:
        require_resumable(checkpoint, settings)
        source = checkpoint_source(settings, checkpoint)
    tokenizer = source.load_tokenizer()
    teacher = find_teacher(settings.teacher, tokenizer) if settings.teacher else None
    device, _ = settings.hardware()
    return load_models(settings, source, tokenizer, World(device), teacher)
