import pytest

from heron_tune.schedules.space import Knob, ceil_div, pick

a, b = Knob("s", "a", (1, 2, 4), ""), Knob("s", "b", (3, 5), "")


@pytest.mark.parametrize(
    ("expr", "text"),
    [
        ((a + b) * 2, "(s.a + s.b) * 2"),
        (a - (b - 1), "s.a - (s.b - 1)"),
        (64 // (a * b), "64 // (s.a * s.b)"),
        (a * 1 + 0, "s.a"),
        (a.divides(12), "12 % s.a == 0"),
        (((a == 1) | (b == 3)) & (a < b), "(s.a == 1 or s.b == 3) and s.a < s.b"),
        ((a > 1).implies(b.among([3, 4])), "1 < s.a => s.b in {3, 4}"),
        (ceil_div(10, a), "ceil_div(10, s.a)"),
    ],
    ids=str,
)
def test_equations_print_with_only_the_brackets_they_need(expr, text):
    assert str(expr) == text


def test_a_rule_cannot_branch_on_a_knob():
    with pytest.raises(TypeError, match="has no value yet"):
        bool(a > 1)


def test_a_divisor_that_may_be_zero_is_refused():
    with pytest.raises(ValueError, match="cannot prove"):
        b // (a - 1)


def test_bounds_and_knobs_follow_from_the_operands():
    chosen = pick(a - 1, [b * 2, 7])
    assert chosen.bounds == (6, 10)
    assert {knob.name for knob in chosen.knobs} == {"s.a", "s.b"}
