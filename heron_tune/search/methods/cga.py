"""CGA: a genetic algorithm whose crossover and mutation act on constraints, guided by the model."""

import functools
import itertools
import math

import numpy as np

from heron_tune.schedules.space import Point, Points, Variable

from ..breeding import breed, neighbours, switches, trades
from ..context import SearchContext, as_points
from ..evolution import ELITE, GENERATIONS, POPULATION
from ..hedging import hedged
from ..ranked import GREEDY_SHARE, Ranked, Unseen

KEY_SHARE = 0.2
# The population lives on from round to round, so only the first has to search widely.
LATER_GENERATIONS = 2
SETTLED = 192  # trials, after which the model changes so slowly that one generation a round keeps up
IMMIGRANTS = 400  # fresh samples that compete for a place in the population
FEWEST_FIRST_IMMIGRANTS, FIRST_IMMIGRANTS = 1_500, 40_000
FULL_EFFORT = 0.5  # of a round
TILINGS = 150  # the best of each are kept, beside the population
LEADERS = 2  # measured points whose neighbours are tried
REFINED, TRADED = 6, 3  # tilings, in each generation
FIRST_REFINED = 75  # further tilings in each generation of the first round
NOISE = 0.03
PROMISING = 1.25  # times the best prediction
CANDIDATES = 500  # from which a batch is chosen
SURE_SHARE = 0.2  # of a batch, which follows a trained model's order with no hedging
# Variants of one tiling differ in minor knobs. Left alone, they would fill a population or a batch.
PER_TILING, PER_TILING_IN_POOL, PER_TILING_IN_CANDIDATES, PER_TILING_IN_BATCH = 6, 24, 48, 3
FIRST_TILINGS = 5  # a batch is hedged over at least this many, while nothing has been measured


class ConstraintGA:
    learns = True

    def __init__(self, context: SearchContext, by_importance: bool = True) -> None:
        """Without `by_importance` this is RCGA, which draws its key variables evenly."""
        self._context, self._by_importance = context, by_importance
        self._survivors = context.array([])  # kept from one round to the next
        self._grafts = itertools.cycle([False, True])
        # The leading points seldom change, and their trades take long to list.
        self._trades = functools.lru_cache(16)(self._list_trades)

    def propose(self, count: int) -> list[Point]:
        context, leaders = self._context, self._context.best(LEADERS)
        nearby = np.concatenate(
            [neighbours(context.space, leaders), *map(self._trades, as_points(leaders[:1]))]
        )
        rivals = context.array([*(context.taken - context.seconds.keys()), *as_points(leaders[:1])])
        if len(self._survivors):
            known, immigrants, refined = self._survivors, IMMIGRANTS, REFINED
            generations = LATER_GENERATIONS if len(context.seconds) < SETTLED else 1
        else:  # a family that gets only a few trials gets only a short search
            effort = min(count / (FULL_EFFORT * context.round_size), 1)
            known, generations = context.seeds, max(round(effort * GENERATIONS), LATER_GENERATIONS)
            immigrants = max(int(effort * context.breadth * FIRST_IMMIGRANTS), FEWEST_FIRST_IMMIGRANTS)
            refined = max(int(effort * context.breadth * FIRST_REFINED), REFINED)
        # The model takes as long over a few points as over hundreds, so it is asked about all at once.
        known = np.concatenate([known, context.best(ELITE), nearby, rivals])
        start = Ranked.of(context, np.concatenate([known, context.sampler.sample(context.rng, immigrants)]))
        if not start:
            return context.fresh(count)
        start = start[len(known) :].sorted().per_tiling(2).merged(start[: len(known)])
        seen = self._evolve(start, generations, refined)
        return self._choose(seen.untried(context), seen[seen.among(rivals)], nearby, count)

    def _evolve(self, pool: Ranked, generations: int, refined: int) -> Ranked:
        """Returns every point that it met, the best predicted first."""
        context, seen, unseen = self._context, pool, Unseen(pool.points)
        elite, taken = context.best(ELITE), context.array(list(context.taken))
        for _ in range(generations):
            # Tried points would in time fill a good tiling's places. One stays for the local search.
            tried = pool.among(taken)
            pool = pool[~tried].per_tiling(PER_TILING_IN_POOL).merged(pool[tried].per_tiling(1))
            population = pool.per_tiling(PER_TILING)[:POPULATION]
            mothers, fathers = (population.roulette(context.rng, POPULATION) for _ in range(2))
            mothers[: len(elite)] = elite  # a measurement outweighs what the model makes of it
            children = breed(context, mothers, fathers, self._keys())
            steps = self._local_search(pool, refined, graft=next(self._grafts))
            found = Ranked.of(context, unseen(np.concatenate([children, steps])))
            pool, seen = pool.merged(found), seen.merged(found)
        kept = pool.per_tiling(PER_TILING)[:POPULATION], pool.per_tiling(1)[:TILINGS]
        self._survivors = np.concatenate([x.points for x in kept])
        return seen

    def _local_search(self, pool: Ranked, others: int, graft: bool) -> Points:
        """A local search on the minor knobs, which crossover is slow to improve.

        With poor minor knobs, a good tiling looks worse than a poor one. So the best of the leading
        tilings and of some `others` take a step in each knob; `graft` first gives every tiling
        the leader's minor knobs.
        """
        space, bests = self._context.space, pool.per_tiling(1).points
        if graft:
            bests = np.where(self._context.minor_knobs, bests[0], bests)
        rough = self._context.rng.permutation(bests[REFINED:TILINGS])[:others]
        steps = neighbours(space, np.concatenate([bests[:REFINED], rough]))
        further = [bests[space.valid(bests)]] if graft else map(self._trades, as_points(bests[:TRADED]))
        return np.concatenate([steps, *further])

    def _list_trades(self, point: Point) -> Points:
        space, points = self._context.space, self._context.array([point])
        # A switch may have made room by shrinking something, which one more step can restore.
        return np.concatenate([trades(space, points), neighbours(space, switches(space, points))])

    def _keys(self) -> list[Variable]:
        """Variables drawn by their importance to the model; evenly, before it has learned any."""
        variables = self._context.space.variables
        gains = self._context.importance() if self._by_importance else np.zeros(len(variables))
        varies = np.array([x.bounds[0] < x.bounds[1] for x in variables])
        odds = np.where(varies, gains + 0.1 * gains.mean() + 1e-9, 0) + 1e-12
        count = max(round(KEY_SHARE * varies.sum()), 1)
        chosen = self._context.rng.choice(len(variables), count, replace=False, p=odds / odds.sum())
        return [variables[index] for index in chosen]

    def _choose(self, pool: Ranked, rivals: Ranked, nearby: Points, count: int) -> list[Point]:
        """Mostly well predicted points. The rest go `nearby` the best trials, and to untried tilings."""
        context, share = self._context, round(GREEDY_SHARE * count)
        # Noise in the order gives a turn to changes that the model thinks make no difference.
        shuffled = pool[np.argsort(pool.seconds * context.rng.lognormal(0, NOISE, len(pool)))]
        candidates = shuffled.per_tiling(PER_TILING_IN_CANDIDATES)[:CANDIDATES]
        candidates = candidates.merged(pool.per_tiling(PER_TILING_IN_BATCH)[:share])
        if context.seconds:
            sure, most = round(SURE_SHARE * count), PER_TILING_IN_BATCH
        else:
            sure, most = 1, math.ceil(share / FIRST_TILINGS)
        greedy = hedged(context, candidates, rivals, share, sure=sure, per_tiling=most)

        tried = context.tilings(context.array(list(context.taken)))
        novel = pool[~np.isin(pool.tiling, np.concatenate([tried, greedy.tiling]))]
        novel = novel[novel.seconds < PROMISING * pool.seconds.min(initial=np.inf)].per_tiling(1)[:count]
        mutants = shuffled[shuffled.among(nearby)][:count]
        explorers = itertools.zip_longest(as_points(mutants.points), as_points(novel.points))

        ranked = [*as_points(greedy.points), *(x for pair in explorers for x in pair if x)]
        return context.filled([*ranked, *as_points(pool.points[:count])], count)


METHOD = ConstraintGA
