"""The command line: one module for each command, which only parses and prints."""

import errno
import importlib
import io
import os
import platform
import sys
import warnings
from collections.abc import Sequence

import fp4rl
from fp4rl.cli.terminal import plain
from fp4rl.cli.threads import shorten_spinning
from fp4rl.errors import Fp4rlError, UsageError, require_choice, require_supported_system

COMMANDS = {
    "demo": "warm-start a tiny model and train it in W4A4, offline",
    "warmstart": "supervised training of a given or a fresh model",
    "prepare": "calibrate and distil a pretrained model into a good 4-bit start",
    "train": "train a model with GRPO",
    "eval": "measure a model's accuracy under a recipe",
    "generate": "stream a reply to a prompt, or chat",
    "serve": "serve a model over OpenAI's API",
    "export": "write an NVFP4, GGUF or BF16 checkpoint for other programs",
    "data": "check a file of problems",
    "mismatch": "measure the gap between learners and samplers",
    "align": "name the first operation where learner and sampler differ",
    "diagnose": "explain the gap in a file of log-probs from any trainer",
    "profile": "split a step's time by phase and kind of kernel",
    "report": "write a page about one or more runs",
    "study": "run and compare arms over seeds",
    "recipes": "list the precision recipes, or describe one",
    "doctor": "check what this machine can run",
    "bench": "measure speed against baselines",
}


def _usage() -> str:
    listed = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    return f"usage: fp4rl COMMAND [--help]\n\n{fp4rl.__doc__}\n\n{listed}"


def _run(arguments: Sequence[str]) -> int:
    if arguments[0] in ("-h", "--help", "--version"):
        print(f"fp4rl {fp4rl.__version__}" if arguments[0] == "--version" else _usage())
        return 0
    require_choice("the command", arguments[0], COMMANDS)
    require_supported_system()
    if platform.system() == "Darwin":
        warnings.warn("fp4rl is tested on Linux, and has never run on macOS", stacklevel=1)
    # The cache and the gradients take turns in the same memory, which would fragment fixed segments.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    shorten_spinning(os.environ)
    return int(importlib.import_module(f"fp4rl.cli.{arguments[0]}").main(arguments[1:]) or 0)


def _fail(message: object, status: int) -> int:
    print(f"fp4rl: {plain(str(message))}", file=sys.stderr)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a user's mistake, 1 for another failure."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"fp4rl: warning: {plain(str(message))}\n"
    if not arguments:
        print(_usage(), file=sys.stderr)
        return 2
    try:
        return _run(arguments)
    except Fp4rlError as error:
        return _fail(error, 2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":
            raise
        advice = (
            "Lower --micro-batch-tokens or --cache-tokens, add --recompute layers, or use a smaller model."
        )
        return _fail(f"the GPU ran out of memory. {advice}", 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        return _fail(f"{error}. The disk is full: free some space." if is_full else error, 1)
