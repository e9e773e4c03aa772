"""`tune` and `replay`."""

import argparse
import json

from heron_tune.api import run_replay, run_tuning

from .arguments import overrides
from .display import new_console
from .progress_bar import ProgressBar
from .summary import print_summary


def run(arguments: argparse.Namespace) -> int:
    bar, complete = ProgressBar(arguments.verbose), False
    try:
        with bar:
            if arguments.tuned is not None:
                run_replay(arguments.tuned, arguments.config, overrides(arguments), bar)
            else:
                run_tuning(arguments.config, overrides(arguments), bar)
        complete = True
    finally:  # the cases that did finish are reported even if a later one did not
        if bar.results:
            print_summary(new_console(arguments.json), bar.results, complete)
            if arguments.json:
                print(json.dumps({"cases": [result.to_json() for result in bar.results]}))
    return 0
