"""Starts verl's own entry point, as a user would, and reads what it leaves behind."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PRESETS = "hydra.searchpath=[pkg://fp4rl.integrations.verl]"
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
PROMPTS, GROUP = 8, 8


def overrides(preset, settings):
    return [PRESETS, f"+fp4rl={preset}", *(f"{key}={value}" for key, value in settings.items())]


def composed(preset, settings):
    """A job's configuration, after the checks that verl's driver makes before it starts Ray."""
    from hydra import compose, initialize_config_module
    from verl.utils.config import validate_config

    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides(preset, settings))
    validate_config(config, use_reference_policy=False, use_critic=False)
    return config


def _on_a_cpu(ranks, scratch):
    return {
        "trainer.device": "cpu",
        "trainer.n_gpus_per_node": ranks,
        "ray_kwargs.ray_init.num_cpus": 16,
        "+ray_kwargs.ray_init.num_gpus": ranks,
        "+ray_kwargs.ray_init.include_dashboard": False,
        "+ray_kwargs.ray_init.object_store_memory": 200_000_000,
        "+ray_kwargs.ray_init._temp_dir": scratch,
        "data.dataloader_num_workers": 0,
        "reward.num_workers": 1,
        f"{ROLLOUT}.agent.num_workers": 1,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    }


def _environment(scratch, log):
    """Ray asks no cloud-metadata address if the home folder has a bootstrap file."""
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == [], (
        "Ray must stay on loopback: start these tests with `make test-with-verl`"
    )
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    # Ray refuses the GPUs that these jobs pretend to have if all cards are hidden.
    dropped = ("PYTHONDONTWRITEBYTECODE", "CUDA_VISIBLE_DEVICES")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {
        "HOME": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_register_timeout_seconds": "600",
        "RAY_worker_niceness": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "DIST_INIT_METHOD": f"file://{scratch}/group",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(HERE),
        "VERL_USE_EXTERNAL_MODULES": "cpu_platform",
        "VERL_FILE_LOGGER_PATH": str(log),
    }


def train(folder, model, data, preset, ranks, steps, settings):
    """Returns each step's metrics."""
    libraries = "cpu_worker," + ("fp4rl.integrations.verl" if preset == "engine" else "outside_rollout")
    chosen = {
        f"{MODEL}.path": model,
        f"{MODEL}.external_lib": f"[{libraries}]",
        "data.train_files": data,
        "data.val_files": data,
        "data.train_batch_size": PROMPTS,
        "data.max_prompt_length": 32,
        "data.max_response_length": 6,
        "data.shuffle": False,
        "trainer.total_epochs": steps,
        f"{ROLLOUT}.n": GROUP,
        f"{ACTOR}.ppo_mini_batch_size": PROMPTS,
        "reward.custom_reward_function.path": HERE / "reward.py",
        "trainer.logger": "[console,file]",
        "trainer.val_before_train": False,
        "trainer.total_training_steps": steps,
        "trainer.default_local_dir": folder,
    } | settings
    folder.mkdir(parents=True, exist_ok=True)
    # Short, because Ray's sockets lie in it.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as scratch:
        log, output = Path(scratch) / "metrics.jsonl", folder / "output.txt"
        arguments = overrides(preset, _on_a_cpu(ranks, scratch) | chosen)
        with output.open("w") as file:
            done = subprocess.run(
                [sys.executable, "-m", "verl.trainer.main_ppo", *arguments],
                env=_environment(Path(scratch), log),
                cwd=folder,
                stdout=file,
                stderr=subprocess.STDOUT,
                timeout=1500,
            )
        assert done.returncode == 0, output.read_text()[-6000:]
        rows = [json.loads(line) for line in log.read_text().splitlines()]
    return [row["data"] | {"step": row["step"]} for row in rows]


def rollouts(folder, step):
    """All ranks' rows, in a fixed order."""
    rows = [
        json.loads(line) for path in folder.glob("*rollouts.jsonl") for line in path.read_text().splitlines()
    ]
    return sorted(
        (row for row in rows if row["step"] == step), key=lambda row: (row["prompt_ids"], row["token_ids"])
    )
