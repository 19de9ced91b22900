"""The portable backend as a whole. The other files here test its kernels one by one, beside Hopper's."""

import pytest
import torch

from fp4rl.backends import Dispatch, Quantized, get_backend
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.formats.elements import E4M3
from fp4rl.formats.scale_rules import FP8_EXACT_SCALES
from fp4rl.learner import Learner
from fp4rl.recipes import Operand, get_recipe, recipe_names
from tests.support.adapters import adapted_decoder
from tests.support.compare import BF16_ROUNDING, assert_same, heavy_tailed, on_cpu, relative_error
from tests.support.models import random_decoder
from tests.support.responses import sample, sampler_logprobs

REFERENCE = ReferenceBackend()
slow = pytest.mark.slow


@pytest.fixture(params=["ada", "ampere"])
def portable(request, make_kernels, device):
    backend = make_kernels(request.param)
    if device.type == "cpu":
        # That check decodes 600 tokens, which takes the interpreter minutes.
        backend.check_attention = backend.check_nvfp4_cache = lambda *_: None
    return backend


def test_every_e4m3_number_and_its_neighbours_round_as_in_the_reference(portable, device):
    grid = torch.arange(127, dtype=torch.uint8).view(E4M3).float()
    ties = (grid[1:] + grid[:-1]) / 2
    sizes = torch.cat(
        [grid, ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1]), torch.logspace(2.6, 9, 7)]
    )
    x, amax = torch.stack([sizes, -sizes]), torch.tensor([448.0])
    ours = portable.quantize(x.to(device), Operand("fp8"), pack=True, amax=amax.to(device))
    expected = REFERENCE.quantize(x, Operand("fp8"), pack=True, amax=amax)
    assert_same(ours.values, expected.values)
    assert_same(portable.dequantize(ours.compact()), REFERENCE.dequantize(expected))


def test_every_code_under_every_scale_is_decoded_inside_a_product(portable, device):
    every_scale = torch.arange(127, dtype=torch.uint8).view(E4M3)
    cases = {torch.bfloat16: every_scale, E4M3: torch.tensor([0, *FP8_EXACT_SCALES]).to(E4M3)}
    for dtype in list(cases)[: 1 + portable.expands_to_e4m3]:
        scales = cases[dtype][:, None].repeat(1, 8)
        # Every code at every place in a word.
        nibbles = (torch.arange(64) // 8 + torch.arange(64) % 8 * 3 + torch.tensor([[0], [8]])).flatten() % 16
        codes = (nibbles[::2] + 16 * nibbles[1::2]).to(torch.uint8).repeat(len(scales), 1)
        weight = Quantized(torch.empty(len(scales), 128, dtype=dtype, device="meta"), None, codes, scales)
        moved = weight._replace(codes=codes.to(device), block_scales=scales.to(device))
        ours = portable.matmul(Quantized(torch.eye(128).to(device, dtype)), moved, torch.float32, None, None)
        assert_same(ours, REFERENCE.expand(weight).T)


@slow
@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4-w4a16", "nvfp4-w4a8", "nvfp4-hopper-w4a8"])
@pytest.mark.parametrize("counts", [[1], [40], [0, 1, 17, 0, 2], [130, 0, 77]], ids=str)
@pytest.mark.parametrize("depth", [96, 608])
def test_packed_weights_give_the_bits_of_expanded_ones(portable, device, recipe, counts, depth):
    recipe, is_dense = get_recipe(recipe), len(counts) == 1
    x = portable.quantize(torch.randn(sum(counts), depth).to(device), recipe.activation)
    master = heavy_tailed(*[len(counts)][is_dense:], 152, depth)
    weight = portable.quantize(master.to(device), recipe.weight, pack=True)
    sources = torch.randperm(sum(counts)).int().to(device)
    dispatch = None if is_dense else Dispatch(torch.tensor(counts).int().to(device), sources)
    options = (torch.float32, torch.randn(152).to(device) if is_dense else None, dispatch)
    packed = portable.matmul(x, weight.packed_only(), *options)
    assert_same(packed, portable.matmul(x, weight._replace(codes=None), *options))
    assert relative_error(packed, REFERENCE.matmul(*on_cpu((x, weight, *options)))) < BF16_ROUNDING


@pytest.mark.parametrize("portable", [pytest.param("ada", marks=slow), "ampere"], indirect=True)
def test_sampler_and_learner_agree(portable, device):
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    model = random_decoder("nvfp4-hopper-w4a8", "qwen3", device, portable, storage="packed", **shape)
    responses = sample(model, [(3, 4)], group_size=1, max_new_tokens=2, stop_ids=())
    assert_same(Learner(model, 0.9).run(responses).logprobs, sampler_logprobs(responses))


def scored_with_gradient(model, responses):
    logprobs = Learner(model, 0.9).run(responses, lambda _, logprobs: logprobs.sum()).logprobs
    return logprobs, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_exact_and_near_the_reference(model, reference):
    is_small = model.device.type == "cpu"
    prompt, responses, tokens = ((3, 4, 5), 2, 2) if is_small else (tuple(range(70)), 12, 40)
    responses = sample(model, [prompt], group_size=responses, max_new_tokens=tokens, stop_ids=())
    (logprobs, gradient), expected = (scored_with_gradient(m, responses) for m in (model, reference))
    if model.backend.exact:
        assert_same(logprobs, sampler_logprobs(responses))
    # A last-bit difference flips a rounding, which is worth a few percent of an FP8 element and a third of an FP4 one.
    formats = {operand.format for name, operand in model.recipe.operands.items() if name != "weight"}
    bounds = (0.1, 0.6) if "nvfp4" in formats else (0.02, 0.15)
    assert relative_error(logprobs, expected[0]) < bounds[0]
    assert relative_error(gradient, expected[1]) < bounds[1]


@slow
@pytest.mark.parametrize("name", recipe_names())
@pytest.mark.parametrize(("architecture", "storage"), [("qwen3", "expanded"), ("qwen3-moe", "packed")])
def test_every_recipe_has_a_zero_gap_and_agrees_with_the_reference(
    portable, device, name, architecture, storage
):
    is_diagonal = portable.expands_to_e4m3 == (architecture == "qwen3")
    if device.type == "cpu" and not is_diagonal and name != "nvfp4-hopper-fast":
        pytest.skip("the interpreter takes each recipe once with FP8 and once without")
    portable.exact = get_recipe(name).obstacle_to_exactness is None
    if not portable.exact and device.type == "cpu":
        # The library's attention needs a GPU.
        portable.attend = type(portable)(portable.capability).attend
    assert_exact_and_near_the_reference(
        *(
            random_decoder(name, architecture, device, backend, storage=storage, num_hidden_layers=1)
            for backend in (portable, get_backend("reference", device, portable.exact))
        )
    )


@slow
@pytest.mark.parametrize(
    ("name", "architecture"), [("nvfp4-hopper-w4a8", "qwen3-moe"), ("nvfp4-w4a16", "qwen2")]
)
def test_adapters_have_a_zero_gap_and_agree_with_the_reference(portable, device, name, architecture):
    assert_exact_and_near_the_reference(
        *(
            adapted_decoder(name, architecture, device, backend, num_hidden_layers=1)
            for backend in (portable, get_backend("reference", device))
        )
    )


@slow
def test_static_activation_scales_clip_as_in_the_reference(portable, device):
    models = [
        random_decoder("nvfp4", "qwen3", device, backend, num_hidden_layers=1)
        for backend in (portable, get_backend("reference", device))
    ]
    for layer in (layer for model in models for layer in model.projections().values()):
        layer.store.input_amax = torch.tensor([1.5], device=device)
    assert_exact_and_near_the_reference(*models)


@slow
def test_the_benchmark_times_it_against_the_cards_own_bf16(make_kernels, device, monkeypatch):
    from fp4rl.experiments.bench import BenchConfig, arms, run_rows, session

    portable, used = make_kernels("ampere"), {}
    if device.type == "cpu":
        portable.check_attention = lambda *_: None
        for module in (arms, session):
            monkeypatch.setattr(
                module,
                "get_backend",
                lambda name, *rest: portable if name == "portable" else get_backend(name, *rest),
            )
    make_sampler = arms.Sampler

    def sampler(model, *arguments, **options):
        used[model.recipe.name] = model.backend.name
        return make_sampler(model, *arguments, **options)

    monkeypatch.setattr(arms, "Sampler", sampler)
    sizes = {"shapes": "tiny", "max_new_tokens": 2, "repeats": 1, "controls": False}
    ((_, row),) = run_rows(["rollout-moe"], BenchConfig(backend="portable", device=device.type, **sizes))
    assert used == {"nvfp4-hopper-fast": "portable", "bf16": get_backend("auto", device).name}
    assert row["backend"] == "portable" and row["value"] > 0
