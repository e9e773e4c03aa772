"""Tune on a stored space. Each trial's time is one that a GPU measured earlier, so no GPU is needed."""

import argparse
import contextlib
import dataclasses
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ablation.measured_spaces import EXHAUSTIVE, MeasuredSpace
from ablation.search_study import ReplayRunner
from heron_tune.cli.arguments import Parser, add_settings, count, overrides
from heron_tune.cli.main import guarded
from heron_tune.config import Case, Settings, settings_from
from heron_tune.config.settings import CODE_KEYS
from heron_tune.result import Result
from heron_tune.store.logs import OutputFolder
from heron_tune.support.text import duration, printable
from heron_tune.tuning.case import CaseTuner
from heron_tune.tuning.models import check_user_code, steering
from heron_tune.tuning.progress import Observer

DATA = Path(__file__).parent / "data"
TRIALS, OUT = 64, "out/stored"


def tune_stored(name: str, space: MeasuredSpace, settings: Settings) -> Result:
    """Write an ordinary log of the case `name`.

    Nothing is built or checked, so the winner stays out of the kernel library. There is no warm start
    either, so that no earlier run sways a comparison.
    """
    case = Case(name, space.plan.task.problem)
    settings = space.restriction.narrowed(settings)
    check_user_code(settings)  # bad code or a bad constraint is refused before any folder is made
    settings.plans(space.plan.task)
    with contextlib.closing(OutputFolder(settings.out).open([name], case.problem)) as folder:
        return CaseTuner(case, settings, ReplayRunner(space), folder, Observer()).run(deadline=None)


def runs_asked_for(arguments: argparse.Namespace) -> list[Settings]:
    first = settings_from(overrides(arguments), Settings(out_name=OUT, max_trials=TRIALS))
    if not arguments.seeds:
        return [first]
    seeds = range(first.seed, first.seed + arguments.seeds)
    return [dataclasses.replace(first, seed=x, out_name=str(first.out / f"seed-{x}")) for x in seeds]


def main() -> int:
    defaults = f"Here, the defaults are --max-trials {TRIALS} and --out {OUT}."
    parser = Parser(description=__doc__, epilog=defaults, allow_abbrev=False)
    parser.add_argument("space", choices=EXHAUSTIVE, help="one whose every point was measured")
    add_settings(parser, "method", "seed", "max_trials", "out_name", *CODE_KEYS)
    parser.add_argument("--require", action="append", metavar="EXPR", help="a further constraint")
    parser.add_argument("--seeds", type=count, metavar="N", help="run N seeds, each in DIR/seed-NUMBER")
    parser.add_argument("--json", action="store_true", help="print one JSON object, as `tune` does")
    arguments = parser.parse_args()
    runs, space = runs_asked_for(arguments), MeasuredSpace.load(DATA / f"{arguments.space}.json")

    task, out, results = space.plan.task, sys.stderr if arguments.json else sys.stdout, []
    print(f"{task.problem}: {len(space.seconds):,} times stored from the {task.hardware.name}.", file=out)
    print(f"The least is {duration(space.optimum)}. Nothing is built or run now.", file=out)
    if runs[0].user_code:
        print(printable(f"New trials are chosen by {steering(runs[0])}."), file=out)
    for settings in runs:
        results.append(x := tune_stored(arguments.space, space, settings))
        assert x.latency_ms
        best = f"{duration(x.latency_ms / 1e3)} in {x.trials} trials"
        if x.new_trials < x.trials:
            best += f", of which {x.trials - x.new_trials} were in the log already"
        print(printable(f"{settings.method}, seed {settings.seed}: {best}; log in {x.records}"), file=out)
    if arguments.json:
        print(json.dumps({"cases": [x.to_json() for x in results]}))
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
