import contextlib
import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heron_tune import InputError
from heron_tune.schedules.capture import problem_of
from heron_tune.schedules.dtypes import INT32
from heron_tune.schedules.families import plans_for
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.ops.custom.stored import from_text, to_text
from heron_tune.schedules.task import Task, check_problem
from heron_tune.schedules.testdata import make_test_data
from tests.user_operators import GALLERY, padded_convolution

PROBLEM = problem_of(*padded_convolution()[:2])


def edited(old, new):
    assert old in PROBLEM.definition
    return {"definition": PROBLEM.definition.replace(old, new)}


@pytest.mark.parametrize("name", GALLERY)
def test_a_definition_reads_back_as_it_was_written(name):
    text = problem_of(*GALLERY[name]()[:2]).definition
    assert to_text(from_text(text)) == text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (edited('"format":1', '"format":4'), "format version 4, and this release reads up to 3"),
        (edited('"A"', '"A, int* x"'), "damaged"),
        (edited('"A"', '"partial"'), "damaged"),
        (edited('"mul"', '"call_extern"'), "'call_extern' is not supported"),
        (edited('["sum",0]', '["sum",1]'), "damaged"),
        (edited('["sum",0]', '["add",["sum",0],NaN]'), "must be finite"),
        (edited('["sum",0]', '["abs",' * 200 + '["sum",0]' + "]" * 200), "100 levels"),
        (edited(",19,", ",18,"), "out of bounds"),
        ({"definition": ""}, "damaged"),
        ({"definition": "[" * 20_000}, "damaged"),
        ({"definition": 7}, "damaged"),
        ({"args": (2, 8)}, "n2 is missing"),
        ({"out_dtype": INT32}, "contradicts"),
        ({"op": "gemm", "args": (8, 8, 8)}, "gemm takes no definition"),
    ],
)
def test_a_damaged_definition_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        check_problem(dataclasses.replace(PROBLEM, **changes))


def places(value):
    """Every (container, key) in a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@settings(max_examples=300)
@given(st.data())
def test_no_edit_of_a_definition_gives_a_traceback(data):
    fields = json.loads(PROBLEM.definition)
    parts = [json.dumps(container[key]) for container, key in places(fields)]
    container, key = data.draw(st.sampled_from(places(fields)))
    container[key] = json.loads(data.draw(st.sampled_from([*parts, "null", "true", "[]", "-1", "0.5"])))
    problem = dataclasses.replace(PROBLEM, definition=json.dumps(fields))
    with contextlib.suppress(InputError):
        check_problem(problem)
        task = Task(problem, preset("h100"))
        assert plans_for(task, "auto")
        assert make_test_data(task).expected.shape == task.tensors[-1].shape
