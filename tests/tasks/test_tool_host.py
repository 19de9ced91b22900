import contextlib
import os
import resource
import sys
import time
from pathlib import Path

import pytest

from fp4rl.tasks.tools import host
from fp4rl.tasks.tools.toolbox import Sources

TOOLS = '''
import os
import subprocess
import sys
import time

ON_IMPORT = dict(os.environ)
WORK = """
import time
start = time.process_time()
while time.process_time() - start < {}:
    pass
"""


def variable(name: str) -> str:
    return ON_IMPORT[name]


def work(core: int, seconds: float, in_child: bool) -> str:
    os.sched_setaffinity(0, {core})
    if in_child:
        subprocess.run([sys.executable, "-S", "-c", WORK.format(seconds)])
    else:
        exec(WORK.format(seconds))
    return "done"
'''


@pytest.fixture
def tools(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "own.py").write_text(TOOLS)
    with contextlib.closing(
        host.ToolHost(Sources((str(tmp_path / "own.py"),), None, (), ()), None, 60)
    ) as made:
        yield made


def results(tools, calls, seconds):
    """All at once. A call that the trainer would kill gives None."""
    connections = [tools.open(0) for _ in calls]
    for connection, call in zip(connections, calls, strict=True):
        connection.send("call", *call, seconds, 100, seconds=seconds)
    found = {}
    while len(found) < len(calls):
        time.sleep(0.02)
        for connection in set(connections) - found.keys():
            is_overdue = connection.is_overdue()
            try:
                found[connection] = connection.receive()["content"]
            except TimeoutError:
                if is_overdue:
                    found[connection] = None
    for connection in connections:
        connection.close()
    return [found[connection] for connection in connections]


def test_an_import_starts_nothing_that_a_fork_would_lose(tools):
    calls = [("variable", {"name": name}) for name in ("OMP_NUM_THREADS", "PYTORCH_NVML_BASED_CUDA_CHECK")]
    assert results(tools, calls, 60) == ["1", "1"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux records waits.")
@pytest.mark.parametrize("in_child", [False, True])
def test_waiting_for_a_core_is_no_time_out_but_working_too_long_is(tools, monkeypatch, in_child):
    monkeypatch.setattr(host, "_GRACE_SECONDS", 1)
    shared = {"core": min(os.sched_getaffinity(0)), "in_child": in_child}
    calls = [("work", shared | {"seconds": seconds}) for seconds in [0.1] * 32 + [60]]
    *quick, slow = results(tools, calls, seconds=1)
    assert quick == ["done"] * 32
    assert "did not return within 1 seconds" in slow


def test_as_many_sessions_as_it_allows_fit_a_low_limit_on_open_files(tools):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 80, limits[1]))
    try:
        count = tools.most_sessions()
        found = results(tools, [("variable", {"name": "PYTHONHASHSEED"})] * count, 60)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert 1 < len(found) < 80 and len(set(found)) == 1
