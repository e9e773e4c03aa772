import contextlib
import dataclasses
import json
import math

import pytest

from heron_tune import InputError, JobError
from heron_tune.store.logs import read_log
from heron_tune.store.logs.jsonl import LogWriter
from tests.helpers import files_limited_to, gemm, random_candidates, record_of

CANDIDATES = random_candidates(gemm(64, 64, 64, "bf16", layout="TN", epilogue=("bias",)), "mma", 3)
RECORDS = [
    record_of(CANDIDATES[0], 2e-6),
    record_of(CANDIDATES[1], None),
    record_of(CANDIDATES[2], 3e-6, "estimated", "cold"),
]
RECORDS = [dataclasses.replace(x, time=1.7e9) for x in RECORDS]  # test ids must not vary with the clock
TEXT = "".join(record.to_line() for record in RECORDS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.txt"


def append(path, *records):
    with contextlib.closing(LogWriter(path)) as writer:
        for record in records:
            writer.append(record)


def test_records_come_back_as_they_were_written(path):
    append(path, RECORDS[0])
    append(path, *RECORDS[1:])
    assert read_log(path) == RECORDS


def test_only_a_measurement_has_a_latency():
    measured, failed, estimated = map(json.loads, TEXT.splitlines())
    assert (measured["latency"], measured["perf"]) == (2e-6, -math.log(2e-6))
    assert (failed["latency"], failed["status"], failed["cause"]) == (None, "failed", "wrong_result")
    assert (estimated["latency"], estimated["perf"], estimated["estimate"]) == (None, None, 3e-6)


SAVED_AS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("encoding", SAVED_AS)
@pytest.mark.parametrize("line_end", ["\r\n\r\n", "\r"])
@pytest.mark.parametrize("last_end", [True, False])
def test_a_log_saved_by_an_editor_can_be_read_and_added_to(path, caplog, encoding, line_end, last_end):
    path.write_bytes(saved := (TEXT if last_end else TEXT.strip()).replace("\n", line_end).encode(encoding))
    append(path, RECORDS[1])
    assert read_log(path) == [*RECORDS, RECORDS[1]]
    assert path.read_bytes().startswith(saved) and not caplog.messages
    assert path.read_bytes().decode(encoding).endswith(RECORDS[1].to_line())


@pytest.mark.parametrize("encoding", SAVED_AS)
def test_an_empty_log_saved_by_an_editor_can_be_added_to(path, encoding):
    path.write_bytes("".encode(encoding))
    append(path, *RECORDS)
    assert read_log(path) == RECORDS


@pytest.mark.parametrize("encoding", SAVED_AS)
@pytest.mark.parametrize("kept", [1, 5, 201, -7, RECORDS[0].to_line().index("}") + 1])
def test_a_torn_last_line_is_dropped_with_one_warning(path, caplog, encoding, kept):
    whole, longer = TEXT.encode(encoding), (TEXT + RECORDS[0].to_line()).encode(encoding)
    path.write_bytes(whole + longer[len(whole) :][:kept])
    append(path, RECORDS[1])
    assert read_log(path) == [*RECORDS, RECORDS[1]]
    assert ["torn last line" in message for message in caplog.messages] == [True]


def test_joined_files_and_a_block_of_zeros_cost_no_record(path, caplog):
    path.write_bytes(bytes(4096) + 2 * TEXT.encode("utf-8-sig"))
    append(path, RECORDS[0])
    assert (read_log(path), caplog.messages) == ([*RECORDS, *RECORDS, RECORDS[0]], [])


def test_a_line_over_the_limit_is_one_skipped_line(path, caplog):
    path.write_text("x" * 3 * 2**20 + f"\n{TEXT}")
    assert read_log(path) == RECORDS
    assert "skipped 1 of its lines (line 1: it is longer than the limit of 1,048,576" in caplog.text


@pytest.mark.parametrize("last", ["my own note", TEXT.split("\n")[0], TEXT.split("}\n")[0] + ",}"])
def test_a_last_line_that_is_not_torn_is_kept(path, last):
    path.write_text(last)
    append(path, RECORDS[1])
    assert path.read_text() == f"{last}\n{RECORDS[1].to_line()}"


def test_damaged_lines_are_counted_in_one_warning(path, caplog):
    path.write_text(f"[1]\n{TEXT}{{}}\n")
    assert read_log(path) == RECORDS
    assert ["skipped 2 of its lines (line 1" in message for message in caplog.messages] == [True]


def test_a_newer_format_asks_for_an_upgrade(path):
    path.write_text('{"format": 7}\n')
    with pytest.raises(InputError, match=r"format version 7.*upgrade"):
        read_log(path)


def test_one_run_writes_a_log_at_a_time(path):
    with contextlib.closing(LogWriter(path)), pytest.raises(JobError, match="another run is writing"):
        LogWriter(path)


def test_a_full_disk_leaves_only_whole_lines(path):
    path.write_text(TEXT)
    with files_limited_to(len(TEXT) + 100), pytest.raises(JobError, match=r"cannot write .*records\.txt"):
        append(path, RECORDS[0])
    assert path.read_text() == TEXT
