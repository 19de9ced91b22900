import gc
import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch

CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
HAS_GPU = CAPABILITY >= (8, 0)
if not HAS_GPU:
    # Must be set before Triton is first imported.
    os.environ["TRITON_INTERPRET"] = "1"
if not torch.cuda.is_available():
    # Where this torch cannot use the machine's GPU, the tests choose the CPU, and so do their child processes.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
# At Python's default, collections take a seventh of the time of large imports.
gc.set_threshold(20_000)

# Each holds one long test. They start first, so that no worker ends alone with one.
LONG_FILES = ("test_install.py", "test_ranks.py", "test_durability.py")


def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=lambda item: item.path.name not in LONG_FILES)
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True, scope="module")
def _imports_left_out_of_garbage_collection():
    """torch and transformers hold a million objects, which every collection would walk again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    """Outside data and test vectors, which are not part of the repository."""
    folder = Path(os.environ.get("FP4RL_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "vectors").is_dir():
        pytest.skip(f"no outside data and vectors at {folder}; FP4RL_SHARED names another place")
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def make_kernels(device):
    """Makes a backend of Triton kernels: on the GPU, or in Triton's interpreter on a CPU.

    `ada` and `ampere` are the portable backend with FP8 and without. An H100 runs all three.
    """
    pytest.importorskip("triton")
    if device.type == "cpu":
        if HAS_GPU:
            pytest.skip("the kernels run on the GPU here, not in the interpreter")
        from tests.support.interpreter import repair_interpreter

        repair_interpreter()
    from fp4rl.backends.hopper import HopperBackend
    from fp4rl.backends.portable import PortableBackend

    def make(name, exact=True):
        capability = {"hopper": (9, 0), "ada": (8, 9), "ampere": (8, 0)}[name]
        if device.type == "cuda" and (
            capability != CAPABILITY if name == "hopper" else capability > CAPABILITY
        ):
            pytest.skip(f"this GPU cannot run the kernels for {name}")
        return HopperBackend(exact) if name == "hopper" else PortableBackend(capability, exact)

    return make


@pytest.fixture
def hopper(make_kernels):
    return make_kernels("hopper")


@pytest.fixture(
    params=["hopper", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ada", "ampere"))]
)
def kernels(request, make_kernels):
    return make_kernels(request.param)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a two-layer model that has learned the form of an answer to one-digit addition.

    It is stored, because training gives other weights on each kind of processor. It was made by
    `fp4rl warmstart --data arithmetic:0-9 --layers 2 --width 64 --lr 3e-3 --steps 50 --device cpu`.
    """
    stored = Path(__file__).parent / "support/tiny_model"
    return shutil.copytree(stored, tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture
def make(tiny_model, tmp_path):
    """Makes a Trainer for a few tiny steps. Its messages are kept in `.messages`."""
    from fp4rl.train import TrainConfig, Trainer

    def make(out="run", **settings):
        defaults = {
            "model": str(tiny_model),
            "data": "arithmetic:0-9",
            "reward": "tests.support.rewards:varied",
            "device": "cpu",
            # Tests of the process ask for one. Starting it takes as long as these runs.
            "reward_process": False,
        }
        defaults |= {
            "steps": 2,
            "prompts_per_step": 4,
            "group_size": 4,
            "max_new_tokens": 4,
            "lr": 1e-3,
            "save_rollouts": True,
        }
        messages = []
        trainer = Trainer(TrainConfig(out=str(tmp_path / out), **defaults | settings), messages.append)
        trainer.messages = messages
        return trainer

    return make


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    """A folder with a random mixture of six experts, saved by transformers."""
    from tests.support.models import save_with_tokenizer, transformers_model

    torch.manual_seed(0)
    return save_with_tokenizer(transformers_model("qwen3-moe"), tmp_path_factory.mktemp("moe"))


@pytest.fixture
def every_stage_helps(monkeypatch):
    """Whether a preparation's stage helps a tiny model is chance, and it is undone if it does not."""
    falling = itertools.count(0, -1)
    monkeypatch.setattr("fp4rl.preparation.stages.mean_kl", lambda *_: next(falling))
