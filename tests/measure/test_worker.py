import importlib.util
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from heron_tune.measure.worker import RemoteError, Worker, WorkerCrash, WorkerTimeout
from tests.helpers import ROOT, eventually, is_alive


@pytest.fixture
def worker():
    worker = Worker("os")
    yield worker
    worker.close()


def test_an_exception_comes_back_and_the_worker_lives_on(worker):
    pid = worker.call(10, os.getpid)
    with pytest.raises(RemoteError, match="ValueError: invalid literal"):
        worker.call(10, int, "x")
    assert worker.call(10, os.getpid) == pid != os.getpid()


def test_a_hung_worker_is_gone_before_the_next_call(worker):
    pid = worker.call(10, os.getpid)
    with pytest.raises(WorkerTimeout, match=r"no answer within 0\.2 s"):
        worker.call(0.2, time.sleep, 60)
    assert not is_alive(pid)
    assert worker.call(10, abs, -1) == 1


def test_a_dismissed_worker_ends_its_call_and_never_starts_again(worker):
    pid = worker.call(10, os.getpid)
    threading.Timer(0.1, worker.dismiss).start()
    with pytest.raises(WorkerCrash):
        worker.call(10, time.sleep, 60)
    assert not is_alive(pid)
    with pytest.raises(WorkerCrash, match="shut down"):
        worker.start()


def test_a_crash_is_named_and_a_new_worker_takes_over(worker):
    with pytest.raises(WorkerCrash, match="Segmentation fault"):
        worker.call(10, signal.raise_signal, signal.SIGSEGV)
    assert worker.call(10, abs, -1) == 1


def test_sigterm_is_the_parents_to_handle(worker):
    pid = worker.call(10, os.getpid)
    os.kill(pid, signal.SIGTERM)
    assert worker.call(10, os.getpid) == pid


def test_a_worker_that_cannot_start_gives_its_last_words():
    with pytest.raises(WorkerCrash, match="No module named 'no_such_module'"):
        Worker("no_such_module").start()


def test_a_busy_worker_does_not_outlive_a_killed_parent():
    script = (
        "import os, time; from heron_tune.measure.worker import Worker; worker = Worker('os');"
        "print(worker.call(10, os.getpid), flush=True); worker.call(60, time.sleep, 60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        time.sleep(0.2)
        parent.kill()
    assert eventually(lambda: not is_alive(pid))


def test_workers_do_not_see_pytorch(worker, tmp_path, monkeypatch):
    for name in ("torch", "lantern"):
        (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert worker.call(10, importlib.util.find_spec, "torch") is None
    assert worker.call(10, importlib.util.find_spec, "lantern").name == "lantern"
