"""A pytest plugin that spends less of the cores on idle threads, garbage collection and page faults."""

import gc
import os

from heron_tune.support.process import keep_freed_memory, usable_cpus


def pytest_configure(config):
    """xdist's workers share the cores, so a full pool of threads in each would mostly spin."""
    if workers := config.getoption("numprocesses", None):
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            os.environ.setdefault(name, str(max(usable_cpus() // workers, 1)))
    keep_freed_memory()


def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    """What has been imported lives until exit, so no later collection need look at it."""
    gc.freeze()
    gc.enable()
