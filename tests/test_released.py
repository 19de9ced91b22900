"""What the first release computed and named, it still does."""

import graphlib
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fp4rl.learner import Learner
from tests.support.fingerprints import recorded_case
from tests.support.models import random_decoder
from tests.support.responses import random_responses

ROOT, RELEASE = Path(__file__).parents[1], "9c6c796"
RECORDED = json.loads((ROOT / "tests/fixtures/fingerprints-v1.json").read_text())
OLD_NAMES = {
    "backends": "Rotation",
    "backends.hopper.gemm": "gemm",
    "backends.hopper.primitives": "OVERLAPPED round_e4m3",
    "backends.hopper.products": "matmul input_gradient weight_gradient ROW_MULTIPLE",
    "backends.hopper.quantizers": "quantize dequantize",
    "evaluation.estimates": "pass_at wilson_interval mean_with_interval",
    "formats.swizzle": "swizzle_scales",
    "models.layers": "Gain",
    "models.storage": "WeightStorage PACKED_BYTES choose_storage",
    "models.watching": "Watcher InputWatcher InputObserver",
    "nn.adapters": "BorrowedWeight adapt borrowed_weights",
    "nn.gradients": "input_gradient weight_gradient",
    "nn.siblings": "Siblings",
    "objectives.calibration": "GateCalibration",
    "sampler.filters": "keep_likeliest",
    "train.banner": "describe_model",
    "train.batch": "Batch",
    "train.checkpoints": "Progress save_checkpoint",
    "train.clock": "Clock",
    "train.engine": "Engine Update seeded",
    "train.estimate": "estimate_memory",
    "train.experience": "Collector Sample",
    "train.inputs": "Inputs",
    "train.interrupts": "time_limit",
    "train.masters": "MasterWeights",
    "train.optimizer": "Optimizer OptimizerSettings",
    "train.order": "DataOrder",
    "train.sharding": "ShardedWeights load_sharded",
    "train.shared_sampler": "SharedSampler",
    "train.trainer": "Trainer",
    "train.world": "World RankError",
}


@pytest.mark.parametrize("case", RECORDED)
def test_bytes_samples_and_logprobs_are_the_recorded_ones(case):
    found, wanted = recorded_case(*case.split()), dict(RECORDED[case])
    # The backward pass sums in an order that depends on the processor, and then rounds to BF16 or FP8.
    assert found.pop("gradient_norms", []) == pytest.approx(wanted.pop("gradient_norms", []), rel=0.05)
    assert found == wanted


@pytest.mark.slow
def test_everything_is_bit_equal_to_a_checkout_of_the_release(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a git checkout that holds {RELEASE}")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    command = [sys.executable, "-m", "tests.support.fingerprints", "all"]
    runs = [
        subprocess.Popen(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(src)}, stdout=subprocess.PIPE)
        for src in (tmp_path / "src", ROOT / "src")
    ]
    theirs, ours = (json.loads(run.communicate()[0]) for run in runs)
    assert theirs.pop("source").startswith(str(tmp_path)) and len(theirs) > 200
    assert [name for name in theirs if ours[name] != theirs[name]] == []


@pytest.mark.parametrize("module", OLD_NAMES)
def test_moved_and_renamed_things_still_import(module):
    imported = importlib.import_module(f"fp4rl.{module}")
    assert [name for name in OLD_NAMES[module].split() if not hasattr(imported, name)] == []


def test_the_watchers_and_a_layers_old_fields_still_work():
    from fp4rl.models.watching import InputWatcher, Watcher

    class Products(Watcher):
        def matmul(self, x, weight, *others):
            multiplied.append(self.layer_of(weight)[0])
            return self.inner.matmul(x, weight, *others)

    model, multiplied, observed = random_decoder(num_hidden_layers=1), [], []
    for watcher in (
        Products(model),
        InputWatcher(model, lambda name, layer, x, dispatch: observed.append(name)),
    ):
        with watcher.attached():
            Learner(model).run(random_responses([(1, 2)], [3]))
    assert multiplied == [*observed, "lm_head"] and len(observed) == 4
    layer = model.layers[0].mlp.down_proj
    layer.holds, layer.synced = "packed", None
    layer.sync()
    assert layer.synced is layer.store.buffers and not layer.synced.is_expanded


def test_no_files_import_each_other():
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("fp4rl", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) - {name} for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100
