"""The product's flags, config keys, JSON keys and search spaces.

To keep those of a new release, run `python -m tests.release.surface FOLDER` in its checkout.
"""

import functools
import itertools
import json
import lzma
import os
import re
import runpy
import sys
import tempfile
from pathlib import Path

from heron_tune.config import cases, settings
from heron_tune.schedules.dtypes import FLOAT16
from heron_tune.schedules.families import plan_for
from tests.forked import Command
from tests.helpers import ROOT, task_of, with_pytorch
from tests.release.signatures import python_api
from tests.release.snapshot import DATA, formatted

COMMANDS = ["tune", "replay", "space", "explain", "ablate", "report", "export", "train", "doctor"]
COMMANDS += ["compare", "dataset", "library list", "library merge"]
STUDIES = ["ablation_study", "cost_model_study", "ladder_study", "search_study", "tune_stored"]

_CONVOLUTION = [16, 28, 28, 128, 128, 3, 3, 1, 1, 1]
_PRODUCTS = {"gemm": [1024, 1024, 1024], "c2d": _CONVOLUTION}
OPERATORS = {
    "wmma": _PRODUCTS,
    "mma": _PRODUCTS,
    "hopper": _PRODUCTS,
    "simt": {"gemv": [1024, 1024], "var": [16, 64, 56, 56], "dep": _CONVOLUTION},
    "vnni": _PRODUCTS,
}
# These families' default tiles are smaller than an instruction, so a log must always name a tile.
_SMALLEST_TILES = {
    "wmma": {"dense.tile_i": 16, "dense.tile_j": 16},
    "mma": {"dense.tile_i": 16, "dense.tile_j": 16},
    "hopper": {"dense.tile_i": 48},
}
_KEYED_BY_KNOB = ("knobs", "derived", "param", "differing_knobs")
_BOTH = "mma", "hopper"
# Problems that have kernels, or knobs, of their own: a task, and the families that take it
FURTHER_KERNELS = {
    "range": (task_of("gemm", 64, 1024, 1024, least_rows=1), _BOTH),
    "int4": (task_of("gemm", 16, 1024, 1024, weight_dtype="int4", group_size=128), _BOTH),
    "block scales": (task_of("gemm", 256, 1024, 1024, dtype="fp8", scales="block"), _BOTH),
    "dual, with a norm": (task_of("dual_gemm", 256, 1024, 1024, norm="rms"), _BOTH),
    "experts": (task_of("grouped_gemm", 8, 512, 1024, 1024), _BOTH),
    "attention": (task_of("attention", 2, 8, 2, 512, 512, 64, causal=True), _BOTH),
    "fp16 sums": (task_of("gemm", 1024, 1024, 1024, accumulate=FLOAT16), ("wmma", "mma")),
    "layer_norm": (task_of("layer_norm", 64, 4096, dependent_launch=True), ("simt",)),
}


def study(folder, name, arguments):
    """`python -m ablation.NAME ARGUMENTS`, forked like any other command."""
    return Command(folder, [], functools.partial(_run_study, name, arguments.split()))


def _run_study(name, arguments):
    sys.argv[1:] = arguments
    runpy.run_module(f"ablation.{name}", run_name="__main__")


def stdout_of(command):
    assert command.wait().status == 0, command.stderr
    return command.stdout


def json_of(command):
    return json.loads(stdout_of(command))


def flags(folder):
    helps = {"heron-tune": Command(folder, "--help")}
    helps |= {name: Command(folder, f"{name} --help") for name in COMMANDS}
    helps |= {f"ablation.{name}": study(folder, name, "--help") for name in STUDIES}
    return {name: _flags_in(stdout_of(command)) for name, command in helps.items()}


def _flags_in(text):
    """argparse lists each option as `  -p NAME, --platform NAME  its meaning`.

    From Python 3.13 it is `-p, --platform NAME`, so only the last spelling is sure to show a value.
    """
    options = re.findall(r"^  (-.*?)(?:  |$)", text, re.MULTILINE)
    found = {"with a value": [], "switches": []}
    for option in options:
        spellings = [x.split() for x in option.split(", ")]
        found["with a value" if spellings[-1][1:] else "switches"] += [flag for flag, *_ in spellings]
    return found


def config_keys():
    return {"of the run": list(settings.KEYS), "of a problem": list(cases.KEYS)}


def json_keys(folder):
    """To save time, this omits what other tests check: `ablate`, `report` and `space --check`."""
    (folder / "network.yaml").write_text("cases: {small: [gemm, [32, 32, 32], 2]}")
    with lzma.open(ROOT / "benchmarks/data/training.txt.xz", "rt") as trials:
        (folder / "trials.txt").write_text("".join(itertools.islice(trials, 100)))

    def together(commands):
        running = {name: Command(folder, [*words, "--json"]) for name, words in commands.items()}
        return {name: json_of(command) for name, command in running.items()}

    documents = together({
        "tune": ["tune", "-c", "network.yaml", "--family", "wmma", "-m", 1],
        "space": ["space", "-c", "network.yaml", "--family", "wmma", "--sample", 1],
        "train": ["train", "trials.txt", "--out", "model"],
        "library merge": ["library", "merge", DATA / "library_1", "--library", "library"],
        "explain, on dlboost": ["explain", DATA / "format_2", "--source"],
    })  # fmt: skip
    documents |= together({
        "replay": ["replay", "out"],
        "explain": ["explain", "out", "--source"],
        "export": ["export", "out", "--out", "kernel"],
        "library list": ["library", "list", "--library", "library"],
        "doctor": ["doctor"],
        "compare": ["compare", DATA / "format_1_runs"],
        "dataset": ["dataset", "out", "--out", "trials.csv"],
    })  # fmt: skip
    for name in ("best.json", "records.txt"):
        documents[name] = json.loads((folder / "out/small" / name).read_text())
    return {name: _keys_in(document) for name, document in documents.items()}


def _keys_in(value, path="$"):
    """The keys of every object in a document, by its JSONPath."""
    if isinstance(value, list):
        return {place: keys for x in value for place, keys in _keys_in(x, f"{path}[*]").items()}
    if not isinstance(value, dict) or not value:
        return {}
    found = {path: list(value)}
    for key, x in value.items():
        if key not in _KEYED_BY_KNOB:
            found |= _keys_in(x, f"{path}.{key}")
    return found


def spaces(folder, family):
    """For each operator and stage: its knobs' values and defaults, and its derived variables."""
    config = {"family": family, "cases": {op: [op, args] for op, args in OPERATORS[family].items()}}
    if family == "vnni":  # every x86-64 CPU can run this
        config |= {"platform": "dlboost", "isa": "sse2", "threads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "records.txt").write_text("".join(_record_without_knobs(family, x) for x in OPERATORS[family]))
    commands = Command(folder, "space -c config.json --json"), Command(folder, "explain records.txt --json")
    listed, explained = ({case["op"]: case for case in json_of(x)["cases"]} for x in commands)
    return {op: _stages(*listed[op]["families"], explained[op]) for op in OPERATORS[family]}


def _record_without_knobs(family, op):
    """A knob that a record lacks takes its default, which `explain` then shows."""
    sample = DATA / ("format_2" if family == "vnni" else "format_1") / "records.txt"
    record = json.loads(sample.read_text().splitlines()[0])
    record |= {"family": family, "param": _SMALLEST_TILES.get(family, {})}
    record["task"] |= {"op": op, "args": OPERATORS[family][op]}
    if family == "vnni":
        record["device"] |= {"isa_name": "sse2", "threads": 1}
    return json.dumps(record) + "\n"


def _stages(space, explanation):
    given, stages = _SMALLEST_TILES.get(space["family"], {}), {name: {} for name in space["stages"]}
    for stage in explanation["stages"]:
        name, knobs = stage["name"], stage["knobs"]
        stages[name] = {
            "values": {knob: space["knobs"][f"{name}.{knob}"] for knob in knobs},
            "defaults": {knob: value for knob, value in knobs.items() if f"{name}.{knob}" not in given},
            "derived": list(stage["derived"]),
        }
    return stages


def further_spaces():
    """Read from the plans, as `space` would also take the time to count their points."""
    found = {}
    for name, (task, families) in FURTHER_KERNELS.items():
        for family in families:
            space = plan_for(task, family).space
            found[f"{name} in {family}"] = {
                "values": {knob.name: list(knob.values) for knob in space.knobs},
                "defaults": {knob.name: knob.values[0] for knob in space.knobs},
                "derived": [x.name for x in space.derived],
            }
    return found


def torch_api():
    return json.loads(with_pytorch("-m", "tests.release.signatures"))


def keep(out):
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["HERON_TUNE_CACHE"] = str((folder := Path(temporary)) / "cache")
        parts = {"flags": flags(folder), "json_keys": json_keys(folder)}
        parts |= {f"space_{family}": spaces(folder, family) for family in OPERATORS}
    parts |= {"config_keys": config_keys(), "further_spaces": further_spaces()}
    parts |= {"python_api": python_api(), "torch_api": torch_api()}
    out.mkdir(exist_ok=True)
    for name, part in parts.items():
        (out / f"{name}.json").write_text(formatted(part) + "\n")


if __name__ == "__main__":
    keep(Path(sys.argv[1]))
