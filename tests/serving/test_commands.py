"""fp4rl generate and fp4rl serve."""

import io
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from fp4rl.chat import Tokenizer
from fp4rl.cli.replying import parse_as_in_run
from fp4rl.cli.terminal import plain
from fp4rl.errors import UsageError
from fp4rl.sampler import Sampler
from fp4rl.serving.service import Service
from fp4rl.serving.settings import ServerSettings
from tests.support.commands import status

pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:.*only the last counts")

RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"


@pytest.fixture
def generate(folder, capsys):
    def generate(*flags, model=folder, expected=0):
        assert (
            status(
                "generate", "--model", model, "--device", "cpu", "--seed", 5, "--max-new-tokens", 8, *flags
            )
            == expected
        )
        return capsys.readouterr()

    return generate


def pipe(monkeypatch, raw, is_terminal=False):
    stdin = io.TextIOWrapper(io.BytesIO(raw), "utf-8")
    stdin.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stdin", stdin)


def test_generate_prints_the_servers_reply_alone_and_as_plain_text(generate, served, monkeypatch):
    flags = ["--system-prompt", "Be brief.", "--temperature", 2, "--top-k", 200, "--max-new-tokens", 40]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?\nIci"}]
    fields = {"messages": messages, "temperature": 2, "top_k": 200, "max_tokens": 40, "seed": 5}
    text = served.http.post("/v1/chat/completions", json=fields).json()["choices"][0]["message"]["content"]
    printed = generate("--prompt", "Où?\nIci", *flags)
    assert printed.out == plain(text) + "\n" and plain(text) != text
    assert "Recipe: nvfp4-hopper" in printed.err and "--max-new-tokens" in printed.err
    pipe(monkeypatch, "Où?\nIci\n".encode())
    assert generate(*flags).out == printed.out
    cut = generate("--prompt", "Où?\nIci", *flags, f"--stop={text[5:9]}")
    assert cut.out == plain(text[:9]) + "\n" and "--max-new-tokens" not in cut.err


def test_a_chat_remembers_survives_ctrl_c_and_a_line_too_long_and_starts_anew(generate, monkeypatch):
    asked, encode, step, steps = [], Tokenizer.encode_prompts, Sampler.step, iter(range(1000))

    def interrupted(sampler):
        if next(steps) == 12:
            raise KeyboardInterrupt
        return step(sampler)

    monkeypatch.setattr(Sampler, "step", interrupted)
    monkeypatch.setattr(
        Tokenizer, "encode_prompts", lambda *given: asked.append(given[1][0]) or encode(*given)
    )
    pipe(monkeypatch, b"one\n\ntwo\n" + b"x" * 5000 + b"\nthree\n/new\none\n", is_terminal=True)
    printed = generate()
    first, stopped = (turn["content"] for turn in asked[-2][1::2])
    assert [turn["content"] for turn in asked[-2][::2]] == ["one", "two", "three"] and len(asked[-1]) == 1
    assert printed.out.startswith(f"{plain(first)}\n{plain(stopped)}\n") and printed.out.endswith(
        plain(first) + "\n"
    )
    assert len(stopped) <= 4 and "(Stopped.)" in printed.err and "4096 positions" in printed.err


@pytest.mark.parametrize(
    ("flags", "stdin", "message"),
    [
        ([], b" \n", "there is no prompt"),
        ([], b"caf\xe9", "not UTF-8"),
        (["--prompt", ""], b"", "hold some text"),
        (["--prompt", "a", "--top-p", "0"], b"", "top_p is 0"),
        (["--prompt", "a", "--recipe", "nvfp5"], b"", "Did you mean"),
        (["--prompt", "a", "--template-options", "absent=1"], b"", "never reads it"),
    ],
)
def test_generate_refuses_a_mistake_before_it_loads_weights(generate, monkeypatch, flags, stdin, message):
    pipe(monkeypatch, stdin)
    printed = generate(*flags, expected=2)
    assert message in printed.err and "Backend" not in printed.err and not printed.out


def test_runs_checkpoints_adapters_and_exports_bring_their_recipes(generate, make, tmp_path):
    run, checkpoint = (
        generate("--prompt", "1+2", model=m) for m in (RUN, RUN / "checkpoints" / "step-000002")
    )
    assert run == checkpoint and "Recipe: nvfp4" in run.err
    assert "Recipe: bf16" in generate("--prompt", "1+2", "--recipe", "bf16", model=RUN).err
    # A copy, since a run keeps the model that adapters train on in its own folder.
    base = shutil.copytree(RUN, tmp_path / "base")
    list(make(model=str(base), recipe="fp8", lora_rank=2, steps=1, stop=("7",)).run())
    adapted = generate("--prompt", "1+2", model=tmp_path / "run").err
    assert "Recipe: fp8" in adapted and "Adapters: rank 2" in adapted and "stop ('7',)" in adapted
    assert (
        status(
            "export",
            RUN,
            "--out",
            tmp_path / "exported",
            "--prompts",
            2,
            "--max-new-tokens",
            2,
            "--device",
            "cpu",
        )
        == 0
    )
    assert "as-stored" in generate("--prompt", "1+2", model=tmp_path / "exported").err


def test_serve_fails_early_and_in_one_line(monkeypatch, capsys):
    def refusal(*flags):
        assert status("serve", "--model", "/absent", "--port", 0, *flags) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    pytest.importorskip("fastapi")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in refusal("--port", taken.getsockname()[1])
    assert "port is 70000" in refusal("--port", 70000) and "host is ''" in refusal("--host", "")
    assert "no such folder" in refusal()
    assert "max_batch is" in refusal("--max-batch", 10**12, "--cache-tokens", 10**15)
    assert "without a scheme or a port" in refusal("--allowed-hosts", "proxy.example:80")
    assert "system_prompt is not UTF-8" in refusal("--system-prompt", "caf\udce9")
    assert "ulimit -n" in refusal("--max-connections", 10**12)
    monkeypatch.setenv("FP4RL_API_KEY", "")
    assert "api_key must" in refusal()
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "`serve` extra" in refusal()


def test_serve_inherits_the_runs_system_prompt(make, tmp_path):
    list(make(steps=1, system_prompt="1+1").run())
    assert parse_as_in_run(ServerSettings, "serve", ["--model", str(tmp_path / "run")]).system_prompt == "1+1"


def test_a_cache_that_memory_cannot_hold_is_refused(served, monkeypatch):
    monkeypatch.setattr("fp4rl.serving.service.free_bytes", lambda _: 1 << 20)
    with pytest.raises(UsageError, match=r"cache_tokens is .* to fit in memory"):
        Service(served.model, served.tokenizer, ServerSettings(max_batch=2**16, cache_tokens=10**15))


@pytest.mark.slow
def test_serve_as_a_process_with_a_key_from_the_environment_and_ctrl_c(folder):
    openai = pytest.importorskip("openai")
    command = [sys.executable, "-m", "fp4rl", "serve", "--model", folder, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(
        command, env=os.environ | {"FP4RL_API_KEY": "k"}, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(
                found[0]
                for line in server.stderr
                if (found := re.search(r"http://127\.0\.0\.1:\d+/v1", line))
            )
            with pytest.raises(openai.AuthenticationError):
                openai.OpenAI(base_url=url, api_key="other").models.list()
            stream = openai.OpenAI(base_url=url, api_key="k").completions.create(
                model=str(folder), prompt="a", max_tokens=4000, stream=True, extra_body={"ignore_eos": True}
            )
            next(stream)
            server.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            assert (server.wait(), server.stderr.read()) == (130, "fp4rl: interrupted\n")
        finally:
            server.kill()
