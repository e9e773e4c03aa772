"""Crossover and mutation on constraints, so that every child is valid.

A child is any solution of: the space's constraints, and each key variable equal to one parent's
value. Mutation drops one key. NumPy tries many guesses at once; CP-SAT steps in where they starve.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from heron_tune.schedules.space import Points, Space, Variable

from .context import SearchContext

GUESSES = 12  # for each child
MUTATION_RATE = 0.1  # chance that a knob which no key holds takes a new value, not a parent's
STARVED = 0.3  # NumPy has starved if it finds fewer of the children than this
SOLVER_CALLS = 4  # at most; each takes as long as hundreds of guesses
MOST_REPAIRS = 5  # knobs that may change along with a flag


def breed(context: SearchContext, mothers: Points, fathers: Points, keys: Sequence[Variable]) -> Points:
    """One child of each pair, except where neither way finds one."""
    space, rng = context.space, context.rng
    count, width = mothers.shape
    dropped = rng.integers(len(keys), size=(count,))
    moves = np.array([[knob in key.knobs for knob in space.knobs] for key in keys])

    shape = (GUESSES, count, width)
    # Later guesses mix less, and so are likelier to be valid.
    mixing = np.linspace(0.5, 0.05, GUESSES)[:, None, None]
    guesses = np.where(rng.random(shape) < mixing, fathers, mothers)
    chance = MUTATION_RATE + moves[dropped] / np.maximum(moves[dropped].sum(1, keepdims=True), 1)
    guesses = np.where(rng.random(shape) < chance, context.any_values(GUESSES, count), guesses)

    values = space.evaluate(guesses.reshape(-1, width))
    of_mothers, of_fathers = space.evaluate(mothers), space.evaluate(fathers)
    solves: NDArray[np.bool_] = values.satisfy(space.constraints).reshape(shape[:2])
    for index, key in enumerate(keys):
        value = values[key].reshape(shape[:2])
        solves &= (value == of_mothers[key]) | (value == of_fathers[key]) | (dropped == index)

    solved = solves.any(axis=0)
    children = [guesses[solves.argmax(axis=0)[solved], solved]]
    solver_calls = SOLVER_CALLS if solved.mean() < STARVED else 0
    for child in np.flatnonzero(~solved)[:solver_calls]:
        kept = [key for index, key in enumerate(keys) if index != dropped[child]]
        pins = {key.name: {of_mothers[key][child], of_fathers[key][child]} for key in kept}
        if point := context.solver.solve(pins, hint=tuple(guesses[0, child])):
            children.append(context.array([point]))
    return np.concatenate(children)


def steps(space: Space, points: Points) -> Points:
    """Every change of one knob, valid or not."""
    columns = [index for index, values in enumerate(space.choices) for _ in values]
    moved = np.repeat(points[:, None], len(columns), axis=1)
    moved[:, range(len(columns)), columns] = [x for values in space.choices for x in values]
    return moved.reshape(-1, len(space.knobs))


def neighbours(space: Space, points: Points) -> Points:
    """The valid points that differ from one of `points` in at most one knob."""
    moved = steps(space, points)
    return moved[space.valid(moved)]


def trades(space: Space, points: Points) -> Points:
    """Valid points two knobs away, where one step alone is invalid: a deeper tile for fewer stages."""
    moved = steps(space, points)
    repaired = neighbours(space, moved[~space.valid(moved)])
    distance: Points = (repaired[:, None] != points).sum(axis=2).min(axis=1, initial=2)
    far: Points = repaired[distance == 2]
    return far


def switches(space: Space, points: Points) -> Points:
    """Valid points with one flag switched, and as many other knobs changed as that takes.

    Fragment prefetch, for one, can need five changes at once, none of which gains anything alone.
    Each step changes a further knob so that it mends a constraint, and leaves the fewest broken.
    """
    flags = np.array([index for index, values in enumerate(space.choices) if len(values) == 2], np.int64)
    start, width, found = np.repeat(points, len(flags), axis=0), len(space.knobs), [points[:0]]
    held, moved = (np.arange(len(start)), np.tile(flags, len(points))), start.copy()
    moved[held] = [sum(space.choices[x]) for x in held[1]] - start[held]
    for _ in range(MOST_REPAIRS):
        broken = _broken(space, moved)
        invalid = broken.any(axis=1)
        start, moved, broken = start[invalid], moved[invalid], broken[invalid]
        if not len(moved):
            break
        # In a tie the first wins, so the operands' knobs go before the tiling, which is best kept.
        options = steps(space, moved).reshape(len(moved), -1, width)[:, ::-1]
        still = _broken(space, options.reshape(-1, width)).reshape(*options.shape[:2], -1)
        undoes = ((options != moved[:, None]) & (moved != start)[:, None]).any(axis=2)
        mends = (broken[:, None] & ~still).any(axis=2)
        counts = np.where(mends & ~undoes, still.sum(axis=2), np.inf)
        found.append(options[counts == 0])
        going = np.isfinite(counts).any(axis=1)
        start, moved = start[going], options[going, counts.argmin(axis=1)[going]]
    return np.concatenate(found)


def _broken(space: Space, points: Points) -> NDArray[np.bool_]:
    """A row for each point, and a column for each constraint."""
    values = space.evaluate(points)
    held = np.array([values.satisfy([x]) for x in space.constraints], bool)
    return ~held.reshape(len(space.constraints), len(points)).T
