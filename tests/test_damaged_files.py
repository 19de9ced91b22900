"""Truncated and altered files give a clear error or a result, never a traceback."""

import contextlib
import json
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fp4rl.cli.options import file_settings
from fp4rl.diagnostics.diagnosis import diagnose
from fp4rl.errors import UsageError
from fp4rl.export import ExportConfig, export_model
from fp4rl.models import load_model
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.runs import RunFolder
from fp4rl.tasks import load_problems
from fp4rl.train import TrainConfig, Trainer
from fp4rl.train.record import stored_settings
from tests.support.models import CPU

RUN = Path(__file__).parent / "fixtures/run-v1"
ROWS = [{"question": f"What is {n} + é?", "answer": str(n)} for n in range(5)]
CONFIG = b"""lr: 1e-6
steps: 20
eval_data: [arithmetic]
template_options: {enable_thinking: false}
recipe: {base: nvfp4, bf16_last: 2, weight: {scales: fp8_exact}, overrides: {mlp: bf16}}
"""
VALUES = st.sampled_from([None, True, -1, 0, 1.5, 10**30, "", "x", [], [[1]], {}, {"a": 1}])


def examples(count):
    checks = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=checks
    )


def damaged(data, contents, within=None):
    at = data.draw(st.integers(0, min(within or len(contents), len(contents)) - 1))
    new = data.draw(
        st.binary(max_size=2) | st.sampled_from([b'"', b"{", b"[", b",", b"\n", b"9", b"-", b":"])
    )
    return contents[:at] + (new + contents[at + 1 :] if data.draw(st.integers(0, 3)) else b"")


def with_another_value(data, contents):
    """Valid JSON, with one entry at any depth replaced or removed."""
    top = holder = json.loads(contents)
    key = data.draw(st.sampled_from(sorted(holder)))
    while isinstance(holder[key], dict) and holder[key] and data.draw(st.booleans()):
        holder = holder[key]
        key = data.draw(st.sampled_from(sorted(holder)))
    holder[key] = data.draw(VALUES)
    if not data.draw(st.integers(0, 5)):
        del holder[key]
    return json.dumps(top).encode()


def damage_file(data, path):
    contents = path.read_bytes()
    by_value = path.suffix == ".json" and data.draw(st.booleans())
    # Past its header, a safetensors file is numbers, and any of them is valid.
    path.write_bytes(with_another_value(data, contents) if by_value else damaged(data, contents, 1500))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@examples(150)
@given(data=st.data())
def test_data(tmp_path, suffix, data):
    path = tmp_path / f"problems.{suffix}"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
    contents = {
        "jsonl": "".join(json.dumps(row) + "\n" for row in ROWS).encode(),
        "json": json.dumps(ROWS).encode(),
        "csv": (
            "question,answer\n" + "".join(f'"{row["question"]}",{row["answer"]}\n' for row in ROWS)
        ).encode(),
        "parquet": path.read_bytes(),
    }[suffix]
    path.write_bytes(changed := damaged(data, contents))
    try:
        found = [{"question": p.messages[0]["content"], "answer": p.label} for p in load_problems(path)]
    except UsageError as error:
        assert path.name in str(error)
        return
    if contents.startswith(changed):
        assert found == ROWS[: len(found)]
    elif suffix != "parquet":
        assert sum(row not in ROWS for row in found) <= 1 and len(found) >= len(ROWS) - 1


@examples(400)
@given(data=st.data())
def test_configs(tmp_path, data):
    (tmp_path / "a.yaml").write_bytes(damaged(data, CONFIG))
    with contextlib.suppress(UsageError):
        config = TrainConfig(**file_settings(TrainConfig, ["--config", str(tmp_path / "a.yaml")]))
        assert type(config.lr) in (float, type(None)) and type(config.steps) is int and config.steps >= 1


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "metrics.jsonl",
        *(
            f"checkpoints/step-000002/{name}.json"
            for name in ("config", "progress", "tokenizer_config", "generation_config")
        ),
        *(f"checkpoints/step-000002/{name}.safetensors" for name in ("model", "adam_exp_avg")),
    ],
)
@examples(60)
@given(data=st.data())
def test_checkpoints(tmp_path, name, data):
    run = RunFolder(shutil.copytree(RUN, tmp_path / "run", dirs_exist_ok=True))
    damage_file(data, run.path / name)
    with contextlib.suppress(UsageError):
        trainer = Trainer(TrainConfig(**stored_settings(run), resume=True), lambda _: None)
        assert all(parameter.isfinite().all() for parameter in trainer.policy.model.parameters())


@pytest.fixture(scope="module", params=["compressed-tensors", "modelopt"])
def export(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "out"
    export_model(
        ExportConfig(
            model=str(RUN),
            out=str(out),
            format=request.param,
            data="arithmetic",
            max_new_tokens=2,
            device="cpu",
        )
    )
    return out


@examples(200)
@given(data=st.data())
def test_exports(export, tmp_path, data):
    folder = shutil.copytree(export, tmp_path / "copy", dirs_exist_ok=True)
    damage_file(data, folder / data.draw(st.sampled_from(["config.json", "model.safetensors"])))
    with contextlib.suppress(UsageError):
        model = load_model(folder, stored_recipe(folder) or "bf16", CPU, trainable=False, static_scales=True)
        assert all(
            layer.quantized_weight().expanded.isfinite().all() for _, layer in model.quantized_layers()
        )


@examples(200)
@given(data=st.data())
def test_logprob_files(tmp_path, data):
    first, *rest = (RUN / "rollouts.jsonl").read_bytes().splitlines()[:3]
    first = with_another_value(data, first) if data.draw(st.booleans()) else damaged(data, first)
    (tmp_path / "rows.jsonl").write_bytes(b"\n".join([first, *rest]))
    with contextlib.suppress(UsageError):
        assert diagnose(tmp_path / "rows.jsonl").result["responses"] in (2, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nlr: 2", "sets 'lr' twice"),
        ("lr: &a [*a]", "over the limit"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28)),
            "over the limit",
        ),
        ("#" * (2 << 20), "at most 1 MiB"),
    ],
    ids=["repeated", "circular", "multiplying", "large"],
)
def test_a_config_beyond_the_limits_is_refused(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        file_settings(TrainConfig, ["--config", str(tmp_path / "a.yaml")])
