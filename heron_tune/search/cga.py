"""CGA: a genetic algorithm whose crossover and mutation act on constraints, guided by the model."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from heron_tune.cost_model.batch import Column
from heron_tune.schedules.space import Point, Points, Variable

from .breeding import breed
from .ground import Ground, as_points

POPULATION = 200
GENERATIONS = 5
KEY_SHARE = 0.2
GREEDY_SHARE = 0.6
ELITE = 24  # measured points that join the population
IMMIGRANTS = 1_500  # fresh samples that compete for a place in it
FIRST_IMMIGRANTS = 20_000
PRESSURE = 8  # a parent's odds are its predicted speed to this power
PROMISING = 1.25  # times the best prediction
# Variants of one outline differ in minor knobs. Left alone, they would fill a population or a batch.
PER_OUTLINE, PER_OUTLINE_IN_BATCH = 6, 3


@dataclass(frozen=True)
class Ranked:
    """Distinct points, fastest first as the model predicts."""

    points: Points
    seconds: Column
    outline: NDArray[np.int64]

    def __getitem__(self, chosen: NDArray[np.bool_] | slice) -> "Ranked":
        return Ranked(self.points[chosen], self.seconds[chosen], self.outline[chosen])

    def merged(self, other: "Ranked") -> "Ranked":
        points, seconds, outline = (
            np.concatenate(pair)
            for pair in zip(vars(self).values(), vars(other).values(), strict=True)
        )
        rows = np.ascontiguousarray(points).view(np.dtype((np.void, 8 * points.shape[1])))
        first = np.sort(np.unique(rows, return_index=True)[1])
        order = first[np.argsort(seconds[first], kind="stable")]
        return Ranked(points[order], seconds[order], outline[order])

    def varied(self, most: int) -> "Ranked":
        """Only the `most` fastest points of each outline."""
        order = np.argsort(self.outline, kind="stable")
        grouped = self.outline[order]
        place = np.empty(len(order), np.int64)
        place[order] = np.arange(len(order)) - np.searchsorted(grouped, grouped)
        return self[place < most]


class ConstraintGA:
    learns = True

    def __init__(self, ground: Ground) -> None:
        self._ground = ground
        self._population = ground.array([])

    def propose(self, count: int) -> list[Point]:
        ground = self._ground
        elite = ground.best(ELITE)
        immigrants = ground.sampler.sample(
            ground.rng, IMMIGRANTS if len(self._population) else FIRST_IMMIGRANTS
        )
        pool = self._predict(np.concatenate([self._population, elite])).merged(
            self._predict(immigrants)
        )
        if not len(pool.points):
            return ground.fresh(count)
        pool = pool.varied(PER_OUTLINE)[: 10 * POPULATION]
        for _ in range(GENERATIONS):
            population = pool.varied(PER_OUTLINE)[:POPULATION]
            mothers, fathers = self._roulette(population), self._roulette(population)
            mothers[: len(elite)] = elite  # a measurement outweighs what the model makes of it
            pool = pool.merged(self._predict(breed(ground, mothers, fathers, self._keys())))
        self._population = pool.varied(PER_OUTLINE)[:POPULATION].points
        return self._choose(pool, count)

    def _predict(self, points: Points) -> Ranked:
        prediction = self._ground.model.predict(points)
        return Ranked(points, prediction.seconds, prediction.outline)

    def _roulette(self, population: Ranked) -> Points:
        odds = (population.seconds[0] / population.seconds) ** PRESSURE
        return population.points[
            self._ground.rng.choice(len(odds), POPULATION, p=odds / odds.sum())
        ]

    def _keys(self) -> list[Variable]:
        """Variables drawn by their importance to the model; evenly, before it has learned any."""
        variables, gains = self._ground.space.variables, self._ground.model.importance()
        varies = np.array([x.bounds[0] < x.bounds[1] for x in variables])
        odds = (gains + 0.1 * gains.mean() + 1e-9) * varies + 1e-12
        count = max(round(KEY_SHARE * varies.sum()), 1)
        chosen = self._ground.rng.choice(len(variables), count, replace=False, p=odds / odds.sum())
        return [variables[index] for index in chosen]

    def _choose(self, pool: Ranked, count: int) -> list[Point]:
        """The best predicted points; then the best of outlines never tried, where the model guesses."""
        ground = self._ground
        pool = pool[np.array([point not in ground.taken for point in as_points(pool.points)])]
        greedy = pool.varied(PER_OUTLINE_IN_BATCH if ground.seconds else 1)[
            : round(GREEDY_SHARE * count)
        ]
        known = np.concatenate(
            [self._predict(ground.array(list(ground.taken))).outline, greedy.outline]
        )
        novel = pool[~np.isin(pool.outline, known)].varied(1)
        # Once the promising outlines are used up, variants of the good ones pay better.
        others = novel[novel.seconds < PROMISING * pool.seconds.min(initial=np.inf)]
        rest = pool.varied(4 * PER_OUTLINE)[: 4 * count].points
        ranked = [
            *as_points(greedy.points),
            *as_points(others.points),
            *as_points(ground.rng.permutation(rest)),
        ]
        chosen = list(dict.fromkeys(ranked))[:count]
        if len(chosen) < count:
            chosen = list(dict.fromkeys([*chosen, *ground.fresh(count)]))[:count]
        return chosen
