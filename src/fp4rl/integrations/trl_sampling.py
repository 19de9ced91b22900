"""What TRL's samplers need: a converted model's weights as it computes with them, and generate()'s log-probs."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4rl.nn import QuantizedLayer


@torch.no_grad()
def decoded_weights(
    model: torch.nn.Module, masters: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """`masters` are the model's parameters, under any names. Those that it quantizes come back decoded."""
    layers = {
        layer.parameter.data_ptr(): layer
        for layer in model.modules()
        if isinstance(layer, QuantizedLayer) and layer.recipe.weight.format != "bf16"
    }
    for name, master in masters:
        if (layer := layers.get(master.data_ptr())) is None:
            yield name, master
            continue
        decoded = layer.backend_on(master.device).dequantize(layer.quantized_weight())
        is_transposed = layer.weight.stride() != master.stride()
        yield name, (decoded.mT if is_transposed else decoded).to(master.dtype).contiguous()


class DecodingLogprobs:
    """Each forward pass's input is the token that the pass before chose, so only one step's logits are held."""

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature
        self._chosen: list[Tensor] = []
        self._latest: Tensor | None = None

    def _observe(self, _: torch.nn.Module, arguments: Any, options: dict[str, Any], output: Any) -> None:
        if self._latest is not None:
            self._chosen.append(self._latest.gather(1, options["input_ids"][:, -1:])[:, 0])
        self._latest = (output.logits[:, -1].float() / self.temperature).log_softmax(-1)

    @contextlib.contextmanager
    def watching(self, model: torch.nn.Module) -> Iterator[None]:
        with model.register_forward_hook(self._observe, with_kwargs=True):
            yield

    def of(self, completions: Sequence[Sequence[int]]) -> list[list[float]]:
        assert self._latest is not None
        last = torch.tensor([[ids[-1]] for ids in completions], device=self._latest.device)
        rows = torch.stack([*self._chosen, self._latest.gather(1, last)[:, 0]], dim=1).tolist()
        return [row[: len(ids)] for row, ids in zip(rows, completions, strict=True)]
