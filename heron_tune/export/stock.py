"""Built kernels that are kept in the library's folder, each as an export.

A later process, or another machine with a copy of the folder, then needs neither TVM nor NVRTC. Nothing here
imports PyTorch, so a worker can tune for a process that has it: beside a compiler that holds the GIL, the
search runs at a fifth of its speed.
"""

import contextlib
import dataclasses
import hashlib
import json

from heron_tune.config import Workload
from heron_tune.schedules.errors import InputError, JobError
from heron_tune.schedules.families import plans_for
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.store.library import Library
from heron_tune.store.logs.record import problem_fields
from heron_tune.support.files import replace_files
from heron_tune.support.version import __version__
from heron_tune.trial import Candidate

from .manifest import MANIFEST, Export, manifest_text, read_export


def digest_of(*parts: object) -> str:
    """A name for some plain data, problems and candidates, which is the same in every process."""

    def plain(x: object) -> object:
        if isinstance(x, Candidate):
            return x.task.problem, x.task.hardware.model, x.family, dict(x.config), __version__
        return problem_fields(x) if isinstance(x, Problem) else str(x)

    return hashlib.sha256(json.dumps(parts, default=plain, sort_keys=True).encode()).hexdigest()[:24]


def stocked(candidate: Candidate) -> Export:
    """The one that is kept, or else a new build, which is kept from now on."""
    folder = Library().folder / "built" / digest_of(candidate)
    with contextlib.suppress(InputError):  # a missing or damaged one is built again
        return read_export(folder)
    from heron_tune.store.history import carried_over

    from .writer import built  # loads TVM

    export = built(candidate := carried_over(candidate, candidate.task))
    origin = {"family": candidate.family, "knobs": dict(candidate.config)}
    with contextlib.suppress(JobError):  # a read-only library costs only time
        cubin, manifest = folder / f"{export.stem}.cubin", folder / MANIFEST
        replace_files({cubin: export.kernel.cubin, manifest: manifest_text([export], origin)})
    return export


def tune_and_stock(workload: Workload, started: float) -> dict[Problem, str]:
    """Returns the refusals of the problems that no rule fits. The others are tuned all the same."""
    from heron_tune.tuning.progress import Observer
    from heron_tune.tuning.target import open_runner
    from heron_tune.tuning.workload import tune_workload

    refusals = {}
    with contextlib.closing(open_runner(workload.settings)) as runner:
        tasks = [Task(x.problem, runner.hardware) for x in workload.cases]
        for task in tasks:
            try:
                plans_for(task, "auto")
            except InputError as refusal:
                refusals[task.problem] = str(refusal)
        if cases := [x for x in workload.cases if x.problem not in refusals]:
            tune_workload(Workload(workload.settings, cases), runner, Observer(), started)
    for task in tasks:
        for record in Library().table(task, workload.settings.cache):
            stocked(dataclasses.replace(record.candidate, task=Task(record.problem, task.hardware)))
    return refusals
