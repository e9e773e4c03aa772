"""The examples in the release's docs/extending.md still work, even after that page has moved on."""

import json
import re
import shutil

import pytest

from tests.helpers import HERON_TUNE, ROOT, run
from tests.release.snapshot import RELEASE

OPERATOR, FIRST_METHOD, INSTRUCTION, METHOD = re.findall(
    r"```python\n(.*?)```", (RELEASE / "extending.md").read_text(), re.DOTALL
)


def command_in_a_copy(folder, files, case, arguments):
    """Runs heron-tune on one case, from a copy of the package into which `files` are written."""
    package = shutil.copytree(ROOT / "heron_tune", folder / "heron_tune")
    for path, code in files.items():
        (package / path).write_text(code)
    (folder / "config.json").write_text(json.dumps({"cases": {"new": case}}))
    done = run([*HERON_TUNE, *arguments.split(), "-c", "config.json", "--json"], folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["cases"][0]


@pytest.mark.parametrize("method", [FIRST_METHOD, METHOD], ids=["Ground", "SearchContext"])
def test_the_released_operator_and_search_method_work_unchanged(tmp_path, method):
    page = (ROOT / "docs/extending.md").read_text()
    if all(f"```python\n{code}```" in page for code in (OPERATOR, method)):
        pytest.skip("today's page has the same examples, and tests/test_extending.py runs them")
    files = {"schedules/ops/gram.py": OPERATOR, "search/methods/climb.py": method}
    case = command_in_a_copy(
        tmp_path, files, ["gram", [136, 72]], "tune --method climb -m 40 --family hopper"
    )
    assert (case["op"], case["trials"], case["failed"]) == ("gram", 40, {})


def test_the_released_instruction_row_works_unchanged(tmp_path):
    path, row = "schedules/instructions.py", f"    {INSTRUCTION.strip()},\n"
    if row in (table := (ROOT / path).read_text()):
        pytest.skip("the table has this very row, and the mma family's int8 tests run it")
    table, replaced = re.subn(r'^    Instruction\("mma", INT8,.*\n', row, table, flags=re.MULTILINE)
    assert replaced == 1
    product = {"op": "gemm", "args": [32, 64, 32], "in_dtype": "int8"}
    case = command_in_a_copy(tmp_path, {path: table}, product, "space --family mma --sample 1 --check")
    assert case["correct"] == 1
