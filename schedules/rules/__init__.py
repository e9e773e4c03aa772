"""Stage rules. Each declares a stage's knobs and constraints, and returns its steps.

The outer function of a rule builds expression trees only. Its steps, marked `@Step`, run later, for
one point, and read numbers and each other's results through `at[...]`. Constraints say what is
legal or what would repeat another point; guesses about speed belong to the cost model.
"""
