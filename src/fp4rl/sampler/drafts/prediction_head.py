"""The head for multi-token prediction (MTP) that Qwen3.5 is published with, as a drafter.

It is one more layer, with a cache of its own. From a position's last hidden state and the token that follows, it
makes a state from which the model's own head predicts the token after that. It runs in BF16, and is never trained.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fp4rl.errors import UsageError
from fp4rl.models import Decoder, Pass
from fp4rl.models.architecture.specs import AttentionSpec, LinearSpec
from fp4rl.models.files.naming import module_root, pieces
from fp4rl.models.network.attention import Attention
from fp4rl.models.network.block import Layer
from fp4rl.models.network.layers import UNQUANTIZED, build_linear, build_norm
from fp4rl.models.network.passes import Routes
from fp4rl.nn import QuantizedLayer

DEPTH = 3
"""How many tokens in a row it guesses."""
_ROOT = "mtp"
_KEPT_ROWS = 8192


def has_prediction_head(model: Decoder) -> bool:
    return f"{_ROOT}.fc.weight" in model.carried.tensors and bool(model.attentions())


class PredictionHead(torch.nn.Module):
    def __init__(self, model: Decoder) -> None:
        super().__init__()
        config = model.config
        spec = next(layer for layer in config.layers if isinstance(layer.mixer, AttentionSpec))
        self._config = replace(config, layers=(spec,))
        # In a tuple, or it would become a submodule.
        self._model = (model,)
        with torch.device("meta"):
            self.pre_fc_norm_embedding = build_norm(config.final_norm)
            self.pre_fc_norm_hidden = build_norm(config.final_norm)
            self.fc = build_linear(LinearSpec(2 * config.width, {"fc": config.width}), model.backend)
            layer = Layer(spec, len(config.layers), model.recipe.kv_cache, model.backend)
            self.layers = torch.nn.ModuleList([layer])
            self.norm = build_norm(config.final_norm)
        assert isinstance(layer.mixer, Attention)
        layer.mixer.tables = model.attentions()[0].tables
        self.mixers = (layer.mixer,)
        self._load(model)
        self._states = torch.zeros(_KEPT_ROWS, config.width, dtype=torch.bfloat16, device=model.device)

    def _load(self, model: Decoder) -> None:
        """Its tensors are named as those of a decoder with one layer."""
        root = module_root(self._config)
        carried = model.carried.tensors
        stored = {
            root + name.removeprefix(_ROOT): carried[name] for name in carried if name.startswith(_ROOT)
        }
        for name, empty in list(self.named_parameters()):
            fused = torch.empty(empty.shape, dtype=torch.bfloat16, device=model.device)
            for piece in pieces(self._config, name, stored):
                if piece.name not in stored or stored[piece.name].shape != piece.of(fused).shape:
                    raise UsageError(
                        f"the model's {_ROOT}{piece.name.removeprefix(root)} is missing or has another shape than "
                        "config.json calls for. To run without its MTP head, add --speculate copy."
                    )
                piece.of(fused).copy_(stored[piece.name])
            owner, _, leaf = name.rpartition(".")
            module = self.get_submodule(owner)
            setattr(module, leaf, torch.nn.Parameter(fused.float(), requires_grad=False))
            if isinstance(module, QuantizedLayer) and leaf == "weight":
                module.drop_master()

    def forward(self, hidden: Tensor, following: Tensor, step: Pass) -> Tensor:
        """The states for the rows of `step`, whose slots in its cache it fills."""
        (model,) = self._model
        backend = model.backend
        embedded = self.pre_fc_norm_embedding.of(model.embed_tokens(following), backend)
        joined = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden.of(hidden, backend)], 1))
        # Its experts are none of the model's routes.
        update, stream = self.layers[0](joined, None, replace(step, routes=Routes()))
        states: Tensor = self.norm(update, stream, UNQUANTIZED, backend)[0].handle
        return states

    def store(self, serials: Tensor, states: Tensor) -> None:
        self._states.index_copy_(0, serials % _KEPT_ROWS, states)

    def states(self, serials: Tensor) -> Tensor:
        """That of a row that is no longer kept is another row's, which only makes a draft worse."""
        return self._states[serials % _KEPT_ROWS]

    def likeliest(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens, and their probabilities."""
        (model,) = self._model
        logits = model.head.logits(states)
        tokens = logits.argmax(1)
        return tokens, model.backend.score(logits, tokens, model.effective_temperature(1.0)).logprobs.exp()
