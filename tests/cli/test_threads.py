"""Commands make OpenMP's threads sleep soon, unless the user has chosen otherwise."""

import os
import re
import subprocess
import sys

import pytest

from fp4rl.cli.threads import shorten_spinning


@pytest.mark.parametrize("own", [{"OMP_WAIT_POLICY": "ACTIVE"}, {"KMP_LIBRARY": "turnaround"}])
def test_a_users_policy_is_not_overridden(own):
    variables = dict(own)
    shorten_spinning(variables)
    assert variables == own


def test_a_users_own_numbers_stay():
    variables = {"OMP_NUM_THREADS": "4", "GOMP_SPINCOUNT": "7"}
    shorten_spinning(variables)
    assert variables == {"OMP_NUM_THREADS": "4", "GOMP_SPINCOUNT": "7", "KMP_BLOCKTIME": "0"}


def test_the_setting_reaches_torchs_openmp_before_it_loads():
    variables = {name: value for name, value in os.environ.items() if not re.match("G?OMP_|KMP_", name)}
    variables |= {"OMP_DISPLAY_ENV": "VERBOSE", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "fp4rl", "doctor", "--help"]
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as run:
        # OpenMP prints its settings as it loads, so the rest of torch need not.
        settings = (re.search(r"(GOMP_SPINCOUNT|KMP_BLOCKTIME) ?= ?'(\d+)", line) for line in run.stderr)
        found = next(filter(None, settings))
        run.kill()
    assert found.groups() in (("GOMP_SPINCOUNT", "1000"), ("KMP_BLOCKTIME", "0"))
