"""The Python API. The heavy imports wait until it is called, and until the config has been read."""

import dataclasses
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heron_tune.result import Result
from heron_tune.schedules.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from heron_tune.export.runtime import TunedKernel

__all__ = ["Result", "dataset", "load", "replay", "tune", "tune_compute"]


def tune(config: str | os.PathLike[str] | Mapping[str, Any], **settings: Any) -> list[Result]:
    """Tune every case of `config`, resuming from its logs, and return a Result for each.

    `config` is a file, the name of a bundled config, or a dictionary of the same form. `settings`
    are config keys, and override the config's; `out` is short for `out_name`.

    Three settings take your own code, as an object, a class, a function or "FILE.py:NAME". `cost_model`
    steers the search alone: its `predict(frame)` gives seconds for rows with the columns of `dataset`, and
    `fit(frame, seconds)` is optional. `prior` is such a model for XGBoost to correct. `features(frame)`
    gives XGBoost further columns.

    Raises InputError for a bad config or setting, and JobError if the work cannot be done.
    """
    started = time.monotonic()
    from heron_tune.config import load_workload

    workload = load_workload(config, _spelt_out(settings))
    from heron_tune.tuning.progress import Observer
    from heron_tune.tuning.workload import run_tuning

    return run_tuning(workload, Observer(), started)


def tune_compute(
    output: Any,
    inputs: Sequence[Any],
    *,
    name: str | None = None,
    freeze: bool = False,
    accumulate: str = "fp32",
    **settings: Any,
) -> Result:
    """Tune an operator of your own: reductions made with `te.compute`, and elementwise stages around them.

    They are sums that the output reads once, or a chain of sums, maxima and minima over rows.

    `output` is the last stage, and `inputs` lists the placeholders that it is made from. The log goes
    to `<out>/<name>`, and `name` is by default the output's. `settings` are as for `tune`. The log
    holds the operator too, so `replay` and every command work from it alone. With `freeze`, the inputs
    of the product's second factor are constant weights, which are packed only once. With
    `accumulate="fp16"`, tensor cores sum in fp16.

    Raises InputError, saying why, for a DAG that no rule fits, and JobError if the work cannot be done.
    """
    started = time.monotonic()
    from heron_tune.config import Case, Workload, settings_from, values
    from heron_tune.config.cases import problem_options
    from heron_tune.schedules.capture import problem_of
    from heron_tune.schedules.task import check_problem
    from heron_tune.tuning.progress import Observer
    from heron_tune.tuning.workload import run_tuning

    chosen = settings_from(_spelt_out(settings))
    if chosen.platform != "tensorcore":
        raise InputError(f"users' own operators are tuned for the tensorcore platform, not {chosen.platform}")
    options = problem_options({"freeze": freeze, "accumulate": accumulate})
    check_problem(problem := dataclasses.replace(problem_of(output, inputs), **options))
    with values.located("name"):
        case = Case(values.text(str(output.op.name) if name is None else name), problem)
    (result,) = run_tuning(Workload(chosen, [case]), Observer(), started)
    return result


def replay(
    log: str | os.PathLike[str],
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    **settings: Any,
) -> list[Result]:
    """Rebuild, check and time the best schedule of each task in `log`, a file or a folder of them.

    With a `config`, only its cases are replayed.
    """
    from heron_tune.config import settings_and_cases, values

    chosen, cases = settings_and_cases(config, _spelt_out(settings))
    from heron_tune.tuning.progress import Observer
    from heron_tune.tuning.replay import replay_logs

    return replay_logs(values.expanded_path(log), chosen, cases, Observer())


def dataset(log: str | os.PathLike[str], *others: str | os.PathLike[str]) -> "pd.DataFrame":
    """A row for each trial in `log` and the `others`, each of which is a file or a folder of them.

    The columns give the case, run and device, the knobs, the derived variables, the five phases' factors,
    `status` and `estimate_ms`. `latency_ms` is empty unless the trial was measured and worked.

    Raises InputError if a path holds no records.
    """
    from heron_tune.analysis.dataset import dataset_of
    from heron_tune.config import values

    with values.located("log"):
        paths = [values.expanded_path(x) for x in (log, *others)]
    return dataset_of(paths)


def load(folder: str | os.PathLike[str]) -> "TunedKernel":
    """The kernel that `heron-tune export` wrote to `folder`, as `kernel(*inputs, out=None)`.

    It takes DLPack tensors, such as PyTorch's and CuPy's, and runs on their library's current stream.
    If it was tuned with `freeze`, `kernel.prepare(weights)` gives the same over the other inputs.
    If it was tuned for a range of M, each call takes M from its first input; `kernel.rows` is the range.
    Attention takes its queries from Q in the same way, and its keys from K; their range is `kernel.keys`.
    An export is machine code: load only those that you trust.

    Raises InputError for a damaged export or one for another GPU, and JobError if there is no GPU.
    The kernel raises InputError for a tensor that does not fit it.
    """
    from heron_tune.export.runtime import load_export

    return load_export(Path(os.path.expanduser(folder)))


def _spelt_out(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {"out_name" if key == "out" else key: value for key, value in settings.items()}
