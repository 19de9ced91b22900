import torch

# Rounding to BF16 alone gives a relative error of 1.7e-3; two results rounded apart differ by up to twice that.
BF16_ROUNDING = 4e-3


def assert_same(actual, expected):
    """Equal element for element. On failure, says how many differ and where the first one is."""
    assert actual.shape == expected.shape
    actual, expected = (t.detach().cpu() for t in (actual, expected))
    if actual.is_floating_point():
        actual, expected = actual.double(), expected.double()
    differing = (actual != expected).nonzero()
    if len(differing):
        first = tuple(differing[0].tolist())
        raise AssertionError(
            f"{len(differing)} of {actual.numel()} differ; at {first}: {actual[first]} against {expected[first]}"
        )


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = (t.detach().cpu().double() for t in (actual, expected))
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))


def on_cpu(value):
    """Tensors, and records of tensors, moved to the CPU."""
    if isinstance(value, torch.Tensor):
        return value.cpu()
    if isinstance(value, tuple):
        parts = [on_cpu(part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value


def heavy_tailed(*shape, dtype=torch.bfloat16):
    """Rows and blocks of very different sizes, with outliers and some exact zeros."""
    x = torch.distributions.StudentT(3.0).sample(shape)
    x = x * 10 ** torch.empty(*shape[:-1], 1).uniform_(-3, 2)
    block_sizes = 2 ** torch.empty(*shape[:-1], -(-shape[-1] // 16)).uniform_(-16, 0)
    x = x * block_sizes.repeat_interleave(16, -1)[..., : shape[-1]]
    return (x * (torch.rand(shape) > 0.02)).to(dtype)
