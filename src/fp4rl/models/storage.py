"""Which forms of the 4-bit weights a model keeps. The choice changes speed and memory, never a result."""

from typing import TYPE_CHECKING, Literal

from fp4rl.backends.memory import free_bytes

if TYPE_CHECKING:
    from fp4rl.models.decoder import Decoder

WeightStorage = Literal["auto", "packed", "expanded"]

PACKED_BYTES = 9 / 16
# Without packed forms, one matrix in this many keeps its own, so that changed codes can still be counted.
# It shares no factor with the four matrices of a layer, so each kind is among them.
_SAMPLED_ONE_IN = 17


def choose_storage(model: "Decoder", storage: WeightStorage, trainable: bool, ranks: int = 1) -> None:
    """Call before the weights are installed. `auto` keeps both forms while memory is plentiful."""
    layers = [layer for _, layer in model.quantized_layers() if layer.recipe.weight.format == "nvfp4"]
    if storage == "auto" and model.device.type == "cuda":
        in_e4m3 = [layer.recipe.weight.fits_e4m3 and model.backend.expands_to_e4m3 for layer in layers]
        expanded = sum(
            layer.weight.numel() * (2 - small) for layer, small in zip(layers, in_e4m3, strict=True)
        )
        packed = sum(layer.weight.numel() for layer in layers) * PACKED_BYTES
        # Master weights, gradients and Adam's two moments.
        spare = (
            free_bytes(model.device) - 16 * trainable * sum(p.numel() for p in model.parameters()) // ranks
        )
        if expanded > (spare - packed) / 3:
            storage = "packed"
        elif packed > spare / 20 and model.config.experts is None:
            storage = "expanded"
    for index, layer in enumerate(layers):
        is_sampled = storage == "expanded" and index % _SAMPLED_ONE_IN == 0
        layer.holds = "both" if storage == "auto" or is_sampled else storage
