import shutil

import torch

from fp4rl.models import Decoder, read_config
from fp4rl.models.files.calibration import write_calibration
from tests.support.models import CPU


def calibrated_copy(source, folder):
    """Copies a model's folder and gives it uneven random moments, which are returned."""
    model = Decoder(read_config(source), "bf16", CPU)
    shapes = {name: layer.weight.select(-2, 0).shape for name, layer in model.projections().items()}
    model.set_input_moments({name: torch.randn(shape).mul(3).exp() for name, shape in shapes.items()})
    model.set_key_means(torch.randn(model.config.key_means_shape))
    write_calibration(shutil.copytree(source, folder), model)
    return model.input_moments()
