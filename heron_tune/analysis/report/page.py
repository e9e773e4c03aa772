"""Lay out the page. Any text that is not already Html is escaped."""

import base64
import html
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from heron_tune.analysis.ablation.findings import FORMAT as ABLATION_FORMAT
from heron_tune.analysis.charts import png_of
from heron_tune.analysis.compare.comparison import Comparison, compare
from heron_tune.analysis.compare.curves import plot_curves
from heron_tune.analysis.compare.tables import tables_of
from heron_tune.analysis.explain.facts import Explanation, explain
from heron_tune.analysis.explain.prose import describe
from heron_tune.schedules.errors import HeronTuneError
from heron_tune.schedules.families import plan_for
from heron_tune.store.history import LoggedCase, run_key
from heron_tune.store.logs import Record
from heron_tune.store.lookup import every_case, with_ranges_whole
from heron_tune.store.ranges import LoggedRange, bounds
from heron_tune.support.text import duration, printable, rate
from heron_tune.trial import PROVENANCE, Candidate

from . import figures, metrics

logger = logging.getLogger("heron_tune")

SIGNATURE = b"<title>heron-tune report</title>"
FEWEST_TO_LEARN = 10  # records
_SHARED_LOG = (
    "This log holds other runs too. A run learns from the log's earlier trials of its problem and device, "
    "and the time by phase is the sum over all the runs."
)
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Html(str):
    pass


def tag(name: str, /, *children: object, **attributes: str) -> Html:
    given = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    inside = "".join(x if isinstance(x, Html) else html.escape(str(x)) for x in children)
    return Html(f"<{name}{given}>" if name in ("img", "meta") else f"<{name}{given}>{inside}</{name}>")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    head = tag("tr", *(tag("th", x) for x in headings))
    body = (tag("tr", *(tag("td", x) for x in row)) for row in rows)
    return tag("div", tag("table", head, *body), class_="scroll")


def image(png: bytes, description: str) -> Html:
    return tag("img", src="data:image/png;base64," + base64.b64encode(png).decode(), alt=description)


def plot(figure: Any, description: str) -> Html:
    return image(png_of(figure), description)


def report_page(path: Path) -> tuple[str, list[LoggedCase]]:
    """Return the page, and its rows: one for each run of each case."""
    cases = every_case(path)
    runs = [run for case in cases for run in case.runs()]
    sharing: dict[object, list[LoggedCase]] = {}  # names that share a log also share its sections
    for run in runs:
        sharing.setdefault((run.log, run.problem, run_key(run.records[0])), []).append(run)
    runs_in = Counter(first.log for first, *_ in sharing.values())

    rows, sections = [], []
    for number, named in enumerate(sharing.values()):
        cells, body = _run(named[0], has_own_log=runs_in[named[0].log] == 1)
        rows += [[tag("a", _title(x), href=f"#case-{number}"), x.problem, *cells] for x in named]
        sections.append(tag("section", tag("h2", ", ".join(map(_title, named)), id=f"case-{number}"), *body))
    style = Html((resources.files(__package__) / "page.css").read_text("utf-8"))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _CONTENT_SECURITY_POLICY}),
        tag("title", "heron-tune report"),
        tag("style", style),
    )
    headings = ["Case", "Problem", "Device", "Run", "Family", "Latency", "TFLOP/s", "Roofline", "Trials"]
    compared = [tag("section", *_side_by_side(x)) for x in compare(cases) if len(x.runs) > 1]
    ranges = [tag("section", *_kernels(x)) for x in with_ranges_whole(cases) if isinstance(x, LoggedRange)]
    content = tag(
        "body", tag("h1", "heron-tune report"), table(headings, rows), *ranges, *compared, *sections
    )
    return f"<!doctype html>\n{tag('html', head, content, lang='en')}\n", runs


def _title(run: LoggedCase) -> str:
    return printable(f"{run.name} (an earlier shape)" if run.superseded_by else run.name)


def _kernels(case: LoggedRange) -> Iterator[Html]:
    yield tag("h2", printable(f"{case.name}: the kernels of its range"))
    try:
        rows = case.table(case.task, case.comparable(case.task, case.together.records[-1].cache))
    except HeronTuneError as error:
        yield tag("p", error, class_="notice")
        return
    cells = []
    for row in rows:
        record = row.records[0]
        time = duration(record.seconds or 0) + ("" if record.source == "measured" else " (estimate)")
        cells.append(["{} to {}".format(*bounds(row.problem)), record.candidate.family, time])
    yield tag("p", f"{case.problem}, on the {case.task.hardware.name} with a {record.cache} cache.")
    yield table(["M", "Family", "Latency at the most M"], cells)
    pieces = {x.problem for x in case.pieces}  # whose own sections have their ablations
    yield from (x for row in rows if row.problem not in pieces for x in _ablations(row))


def _side_by_side(comparison: Comparison) -> Iterator[Html]:
    yield tag("h2", printable(f"{comparison.name}: its runs side by side"))
    yield tag("p", comparison.problem)
    if figure := plot_curves(comparison):
        yield plot(figure, "The best so far of each method")
    for x in tables_of(comparison):
        yield tag("h3", printable(x.title))
        if x.rows:
            yield table([*x.words, *x.figures], ([*map(printable, row)] for row in x.rows))
        yield from (tag("p", note) for note in x.notes)


def _run(run: LoggedCase, has_own_log: bool) -> tuple[list[object], list[Html]]:
    """Return the run's cells in the overview, and its section."""
    task, records, first = run.task, run.records, run.records[0]
    label = printable(str(first.run or "not recorded"))
    origin = tag("p", f"Run: {label}. Log: {printable(str(run.log))}")
    try:
        winner, record = run.best(task, run.comparable(task, first.cache, {}))
        latency = run.latency_of(record) if record.source == "measured" else None
        x, _ = explain(run.name, winner, record.cache, latency)
    except HeronTuneError as error:  # the other runs are still worth a page
        cells = [task.hardware.name, label, "none", "-", "-", "-", len(records)]
        return cells, [origin, tag("p", error, class_="notice"), *_failures(records)]

    mark = "" if latency else " (estimate)"
    time = duration((x.latency_ms or x.estimate_ms) / 1e3)
    speeds = time + mark, rate(x.roofline.tflops) + mark, f"{x.roofline.share:.0%}{mark}"
    body = [tag("p", f"{x.problem}, {PROVENANCE[x.source]} the {x.device} with a {x.cache} cache."), origin]
    if not latency:
        body.append(tag("p", "Nothing was measured: every time is an estimate.", class_="notice"))
    if not has_own_log:
        body.append(tag("p", _SHARED_LOG))
    body += [*_plots(run, winner, x), *_failures(records), *_ablations(run)]
    body += [tag("h3", "The winner"), tag("pre", describe(x))]
    return [x.device, label, x.family, *speeds, len(records)], body


def _plots(case: LoggedCase, winner: Candidate, x: Explanation) -> Iterator[Html]:
    records, label = case.records, "Latency" if x.latency_ms else "Estimated latency"
    yield plot(figures.progress(records, label), "Best so far, against trials and time")
    plan, small, notes = plan_for(winner.task, winner.family), [], []
    if phases := metrics.phase_seconds(case.log.with_name("stat.txt")):
        small.append(plot(figures.shares(phases, "Time by phase", "{:.1f} s"), "Time by phase"))
    seconds = (x.latency_ms or x.estimate_ms) / 1e3
    small.append(plot(figures.roofline(winner.task, seconds, x.source, x.cache == "cold"), "Roofline"))

    points, times = metrics.timed_points(plan, records)
    if len(points) < FEWEST_TO_LEARN:
        notes.append(f"There are too few {x.family} records to judge the cost model or the knobs.")
    else:
        if x.latency_ms:
            predicted = metrics.predictions(plan, points, times, x.cache == "cold")
            small.append(plot(figures.agreement(times, predicted, x.family), "Predicted against measured"))
        else:
            notes.append("Predicted against measured needs measured records.")
        title = f"Knob importance ({x.family}): share of XGBoost's gain"
        importance = metrics.knob_importance(plan, points, times)
        small.append(plot(figures.shares(importance, title, "{:.0%}"), "Knob importance"))
    yield tag("div", *small, class_="grid")
    yield from (tag("p", note) for note in notes)


def _failures(records: Sequence[Record]) -> Iterator[Html]:
    failures = [x.failure for x in records if x.failure]
    latest = {x.cause: x.message for x in failures}
    counts = Counter(x.cause for x in failures).most_common()
    yield tag("h3", "Failures")
    if failures:
        yield table(["Cause", "Trials", "Latest message"], ((x, n, latest[x][:400]) for x, n in counts))
    else:
        yield tag("p", f"None of the {len(records)} trials failed.")


def _ablations(case: LoggedCase) -> Iterator[Html]:
    for path in sorted((case.log.parent / "ablation").glob("*.json")):
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > ABLATION_FORMAT:
                raise ValueError("it is in a newer format")
            if (stored["problem"], stored["device"]) == (str(case.problem), case.task.hardware.name):
                heading = tag("h3", f"Ablation of the {stored['family']} family, {stored['source']}")
                yield from (heading, image(path.with_suffix(".png").read_bytes(), "Effects on latency"))
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            logger.warning("%s is left out: %r", path, error)
