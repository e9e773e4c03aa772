"""Commands and flags. Values stay text here, and are read by the same code as a config's."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from heron_tune import InputError, __version__
from heron_tune.search.methods import METHOD_NAMES

# Flags that set the config key of the same name: key -> (spellings, placeholder, help)
SETTINGS = {
    "platform": (["-p", "--platform"], "NAME", "tensorcore (default), or dlboost for an x86 CPU"),
    "family": (["--family"], "NAME", "auto (default), wmma, mma, hopper or simt; on dlboost, vnni"),
    "gpu": (["--gpu"], "NAME", "the GPU to estimate for: t4, a100, rtx3080, rtx4090, h100 (default), h200"),
    "device_id": (["-d", "--device_id", "--device-id"], "N", "which GPU to use (default 0)"),
    "isa": (["--isa"], "NAME", "on dlboost: auto (default), portable, avx512_vnni, avx_vnni, avx2 or sse2"),
    "threads": (["--threads"], "N", "on dlboost: a kernel's threads (default: one for each core)"),
    "seed": (["--seed"], "N", "seed of the search (default 0)"),
    "start_id": (["-sid", "--start_id", "--start-id"], "N", "the first case, counting from 0"),
    "end_id": (["-eid", "--end_id", "--end-id"], "N", "the last case, inclusive"),
    "runner": (["--runner"], "NAME", "auto (default), gpu, estimate or ray"),
    "ray_address": (
        ["--ray-address"],
        "ADDRESS",
        "a Ray cluster: ray://HEAD:10001, or HEAD:6379 on its nodes",
    ),
    "cache": (["--cache"], "MODE", "time with a warm (default) or cold L2"),
    "out_name": (["--out"], "DIR", "folder for the logs (default: the config's out_name)"),
    "method": (["--method"], "NAME", f"one of {', '.join(METHOD_NAMES)} (default CGA)"),
    "max_trials": (["-m", "--max-trials", "--max_trials"], "N", "lower the config's trials for each case"),
    "time_budget": (["--time-budget"], "SECONDS", "for the whole run, shared among its cases"),
    "cost_model_device": (
        ["--cost-model-device"],
        "NAME",
        "where XGBoost trains: auto (default), cpu or cuda",
    ),
    "cost_model": (["--cost-model"], "FILE.py:NAME", "your own cost model, in place of XGBoost"),
    "prior": (["--prior"], "FILE.py:NAME", "your own cost model, for XGBoost to correct"),
    "features": (["--features"], "FILE.py:NAME", "a function that gives XGBoost further columns"),
}
_EVERYWHERE = ("platform", "family", "gpu", "device_id", "isa", "threads")
_RANGE = ("start_id", "end_id")
_CONFIG_HELP = "a JSON or YAML file, or the name of a bundled config"
_LOG_HELP = "a records.txt, or a folder of them"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def add_settings(parser: argparse.ArgumentParser, *keys: str) -> None:
    for key in keys:
        spellings, placeholder, meaning = SETTINGS[key]
        parser.add_argument(*spellings, dest=key, metavar=placeholder, help=meaning)


def count(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def path(text: str) -> Path:
    """An argparse type, which reads a path as a config's `out_name` is read."""
    from heron_tune.config import values  # not at the top, as `doctor` must start without PyYAML

    try:
        return values.expanded_path(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(prog="heron-tune", description="A constrained autotuner for tensor-core kernels.")
    parser.add_argument("--version", action="version", version=f"heron-tune {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *keys: str, pins: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        add_settings(sub, *keys)
        if pins:
            sub.add_argument(
                "--set", action="append", metavar="KNOB=VALUE", help="hold a knob at a value, or among a,b,c"
            )
            sub.add_argument(
                "--require",
                action="append",
                metavar="EXPR",
                help="a further constraint, as 'tile_i == tile_j'",
            )
        sub.add_argument(
            "--json", action="store_true", help="print one JSON object; the rest goes to standard error"
        )
        sub.add_argument("-v", "--verbose", action="store_true", help="show every trial")
        return sub

    tune = command("tune", "find the fastest kernel for each case of a config", *SETTINGS)
    tune.add_argument("-c", "--config", required=True, metavar="FILE", help=_CONFIG_HELP)
    tune.add_argument(
        "-t", "--tuned", type=path, metavar="LOG", help="replay this log, or folder of logs, and tune nothing"
    )
    tune.add_argument(
        "--seed-from", metavar="LOG", help="try this log's best schedules first; it may be Heron's"
    )

    timing = *_EVERYWHERE, *_RANGE, "runner", "ray_address", "cache"
    replay = command("replay", "rebuild, check and time the best schedule of a log", *timing)
    replay.add_argument("tuned", type=path, metavar="LOG", help=_LOG_HELP)
    replay.add_argument("-c", "--config", metavar="FILE", help="replay only this config's cases")
    for sub in (tune, replay):
        sub.add_argument(
            "--warm-start",
            action=argparse.BooleanOptionalAction,
            help="start from a trained model and the nearest tuned shapes (the default), or from nothing",
        )
        sub.add_argument(
            "--warm-start-model", metavar="DIR", help="from `train`, in place of the shipped one"
        )
        sub.add_argument(
            "--vendor",
            action=argparse.BooleanOptionalAction,
            help="on a GPU, race cuBLASLt or PyTorch beside the finalists (the default)",
        )

    train = command("train", "train a warm-start model on the measurements in logs", "cache", pins=False)
    train.add_argument("logs", nargs="+", type=path, metavar="LOG", help=_LOG_HELP)
    train.add_argument("--out", required=True, type=path, metavar="DIR", help="folder for the model")
    train.add_argument(
        "--device", default="", metavar="NAME", help="part of its name, if the logs have several"
    )

    choice = *_EVERYWHERE, *_RANGE, "seed"
    space = command("space", "print the stages, knobs and equations of each case", *choice)
    space.add_argument("-c", "--config", required=True, metavar="FILE", help=_CONFIG_HELP)
    space.add_argument("--sample", metavar="N", help="draw this many valid points")
    space.add_argument("--check", action="store_true", help="compile the points, and check them on the CPU")

    explain = command("explain", "show a schedule's loops, resources and limits", *choice, "cache")
    explain.add_argument("log", nargs="?", type=path, metavar="LOG", help=_LOG_HELP)
    explain.add_argument(
        "-c", "--config", metavar="FILE", help="only these cases; with no log, their best estimated points"
    )
    explain.add_argument("--record", metavar="N", help="a case's Nth record, from 1, in place of its best")
    explain.add_argument("--rows", metavar="M", help="of a range of M, only the kernel that serves this one")
    explain.add_argument("--source", action="store_true", help="add the CUDA source, or a CPU's assembly")
    explain.add_argument("--profile", action="store_true", help="add Nsight Compute's key counters")

    ablate = command("ablate", "measure how much each stage's knobs matter", *SETTINGS)
    ablate.add_argument("-c", "--config", metavar="FILE", help=f"{_CONFIG_HELP}; optional with --baseline")
    ablate.add_argument("--stage", default="all", metavar="NAME", help="one stage, or all (default)")
    ablate.add_argument("--samples", default="200", metavar="N", help="settings of each stage (default 200)")
    ablate.add_argument("--baseline", type=path, metavar="LOG", help="start from this log's best schedule")
    ablate.add_argument(
        "--rows", metavar="M", help="of a range of M, the kernel for this one (default: the most)"
    )
    ablate.add_argument(
        "--release", action="store_true", help="also move the other stages' knobs that rule a value out"
    )

    export = command(
        "export", "write a log's best kernels as files to ship", "family", "cache", *_RANGE, pins=False
    )
    export.add_argument("log", type=path, metavar="LOG", help=_LOG_HELP)
    export.add_argument(
        "--out", required=True, type=path, metavar="DIR", help="with several cases, each gets a folder in it"
    )
    export.add_argument(
        "--gpu", dest="logged_gpu", metavar="NAME", help="which GPU's kernels, if the log has several"
    )
    export.add_argument("-c", "--config", metavar="FILE", help="only this config's cases")

    for sub in (tune, replay, space, explain, ablate, export):
        sub.add_argument(
            "--dependent-launch",
            action="store_const",
            const=True,
            help="let the config's Hopper kernels overlap the kernel before them",
        )
        sub.add_argument(
            "--freeze",
            action="store_const",
            const=True,
            help="pack the config's weights once, not on every call",
        )
        sub.add_argument("--accumulate", metavar="TYPE", help="fp32 (default), or fp16 for wmma and mma")

    report = command("report", "write one HTML page on the runs in a folder", pins=False)
    report.add_argument("folder", type=path, metavar="DIR", help="a tuning run's output folder, or one log")
    report.add_argument(
        "--out", type=path, metavar="FILE", help="where to write it (default: DIR/report.html)"
    )

    dataset = command("dataset", "write the trials of logs as a table, with their features", pins=False)
    dataset.add_argument("logs", nargs="+", type=path, metavar="LOG", help=_LOG_HELP)
    dataset.add_argument("--out", required=True, type=path, metavar="FILE.csv", help="where to write it")

    compare = command("compare", "set runs, methods, seeds or GPUs side by side", pins=False)
    compare.add_argument("logs", nargs="+", type=path, metavar="LOG", help=_LOG_HELP)
    compare.add_argument("--out", type=path, metavar="DIR", help="folder for the plots of the best so far")
    compare.add_argument(
        "--within", default="2", metavar="PERCENT", help="count the trials to this near the best (default 2)"
    )

    purpose = "list the best kernels kept from earlier runs, or merge in another machine's"
    library = commands.add_parser("library", help=purpose, description=purpose)
    actions = library.add_subparsers(dest="action", required=True, metavar="ACTION")
    listing = actions.add_parser("list", help="show the best kernel of each task and device")
    merge = actions.add_parser("merge", help="take other libraries' kernels, where they are new or faster")
    merge.add_argument(
        "sources", nargs="+", type=path, metavar="DIR", help="another library, or one of its files"
    )
    for action in (listing, merge):
        action.add_argument(
            "--library", type=path, metavar="DIR", help="in place of the one in the cache folder"
        )
        action.add_argument("--json", action="store_true", help="print one JSON object")

    purpose = "say what is installed, what is missing, and how to fix it"
    doctor = command("doctor", purpose, "device_id", pins=False)
    doctor.add_argument(
        "--speed", action="store_true", help="time XGBoost, the sampler and builds on this host"
    )
    return parser.parse_args(argv)


def chosen_rows(arguments: argparse.Namespace) -> int | None:
    from heron_tune.config import values  # only now, so that --help loads nothing

    with values.located("--rows"):
        return None if arguments.rows is None else values.whole(arguments.rows)


def overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    given = vars(arguments)
    of_problem = "accumulate", "dependent_launch", "freeze"
    keys = *SETTINGS, *of_problem, "set", "require", "seed_from", "vendor", "warm_start", "warm_start_model"
    return {key: given[key] for key in keys if given.get(key) is not None}
