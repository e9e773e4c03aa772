import statistics

import numpy as np
import pytest

from heron_tune.cost_model.learned import LearnedModel, Training
from heron_tune.measure.estimate import estimates
from heron_tune.schedules.families import plan_for, plans_for
from heron_tune.schedules.pins import narrowed
from heron_tune.search import breeding, evolution
from heron_tune.search.borrowing import counterpart
from heron_tune.search.context import SearchContext, as_points
from heron_tune.search.methods import sdga
from heron_tune.search.portfolio import METHODS, Portfolio
from heron_tune.trial import Candidate
from tests.helpers import config_with, gemm

TASK = gemm(2000, 1000, 3000)


def search(plans, method, rounds, seconds_of, seed=0, size=32):
    rng = np.random.default_rng(seed)
    portfolio, tried = (
        Portfolio([SearchContext(x, LearnedModel(x, False, Training()), rng) for x in plans], method),
        [],
    )
    for _ in range(rounds):
        batch = portfolio.propose(size)
        for candidate, seconds in zip(batch, seconds_of(batch), strict=True):
            portfolio.observe(candidate, seconds)
            tried.append((candidate, seconds))
    return tried


def quirky(batch):
    """A GPU with a taste that the analytic model does not share."""
    return [
        seconds * (1 + 0.6 * (x.config["dense.tile_i"] != 64) + 0.4 * (x.config["dense.raster"] != 4))
        for x, seconds in zip(batch, estimates(batch, cold=False), strict=True)
    ]


def distinct(tried):
    return {(x.family, *x.config.values()) for x, _ in tried}


@pytest.mark.parametrize("method", METHODS)
def test_proposals_are_valid_distinct_and_fixed_by_the_seed(method, monkeypatch):
    if method == "SDGA":  # it calls the solver for every invalid child
        monkeypatch.setattr(evolution, "POPULATION", 40)
        monkeypatch.setattr(sdga, "POPULATION", 40)
        monkeypatch.setattr(evolution, "GENERATIONS", 2)
    plans = [plan_for(TASK, "hopper")]
    first, again = (search(plans, method, 3, quirky) for _ in range(2))
    assert all(plans[0].space.allows(candidate.config) for candidate, _ in first)
    assert len(distinct(first)) == 96
    assert first == again and first[:32] != search(plans, method, 1, quirky, seed=1)


def test_cga_learns_from_measurements_and_beats_crand():
    cga, crand = (search([plan_for(TASK, "mma")], method, 6, quirky) for method in ("CGA", "CRAND"))
    winner, best = min(cga, key=lambda trial: trial[1])
    assert best < 0.7 * min(seconds for _, seconds in crand)
    assert (winner.config["dense.tile_i"], winner.config["dense.raster"]) == (64, 4)


def test_tried_points_do_not_crowd_the_best_tiling_out_of_cga():
    class Fond:
        """Of one tiling, and most of the points that it has seen. It has only the protocol's one method."""

        def predict(self, points):
            seen = np.array([point in context.taken for point in as_points(points)], bool)
            return 3.0 - (context.tilings(points) == favourite) - 0.1 * seen

    context = SearchContext(plan_for(TASK, "mma"), Fond(), np.random.default_rng(0))
    sample = context.sampler.sample(context.rng, 20_000)
    tilings = context.tilings(sample)
    favourite = statistics.mode(tilings)
    for point in as_points(sample[tilings == favourite][:30]):
        context.observe(point, 1.0)
    context.train()
    first = METHODS["CGA"](context).propose(16)[:3]
    assert context.tilings(context.array(first)).tolist() == [favourite] * 3


def test_a_borrowed_point_is_kept_where_it_is_valid_and_repaired_where_it_is_not():
    config = config_with(plan_for(TASK, "hopper"), tile_i=128, tile_j=128, split=8, panels=1)
    similar, shallow = (
        SearchContext(
            plan_for(gemm(2000, k, 1000), "hopper"),
            LearnedModel(plan_for(gemm(2000, k, 1000), "hopper"), False, Training()),
            None,
        )
        for k in (2000, 128)
    )
    foreign = Candidate(TASK, "hopper", config)
    assert similar.space.config(counterpart(similar, foreign)) == config
    repaired = shallow.space.config(counterpart(shallow, foreign))
    assert shallow.space.allows(repaired) and not shallow.space.allows(config)
    assert sum(repaired[name] != config[name] for name in config) <= 2


@pytest.mark.parametrize("method", METHODS)
def test_a_small_space_is_tried_to_its_last_point(method):
    plan = plan_for(TASK, "mma")
    free = "dense.raster", "dense.unroll", "dense.vectorize"
    plan = narrowed(
        plan, {name: (x,) for name, x in config_with(plan, swizzle=0).items() if name not in free}
    )
    size = len(SearchContext(plan, LearnedModel(plan, False, Training()), None).solver.enumerate({}, 1000))
    tried = search([plan], method, 4, quirky)
    assert 32 < len(tried) == len(distinct(tried)) == size < 96


def test_trials_go_to_the_family_that_measures_fastest():
    def mma_wins(batch):
        return [1e-4 if x.family == "mma" else 3e-4 for x in batch]

    families = [x.family for x, _ in search(plans_for(TASK, "auto"), "CRAND", 4, mma_wins)]
    assert set(families[:32]) == {"wmma", "mma", "hopper"}
    assert families[:32].count("hopper") > 16  # on the analytic model's word
    assert families[32:].count("mma") > 90


@pytest.mark.parametrize("guesses", [breeding.GUESSES, 1], ids=["numpy", "cp-sat"])
def test_children_take_all_keys_but_one_from_a_parent(monkeypatch, guesses):
    if guesses == 1:  # starve NumPy
        monkeypatch.setattr(breeding, "GUESSES", 1)
        monkeypatch.setattr(breeding, "MUTATION_RATE", 1.0)
    context = SearchContext(
        plan_for(TASK, "wmma"),
        LearnedModel(plan_for(TASK, "wmma"), False, Training()),
        np.random.default_rng(0),
    )
    space, parents = context.space, context.sampler.sample(context.rng, 2)
    names = ("dense.tile_i", "dense.threads", "A.shared.bytes", "dense.wmma.accumulator.tile_k")
    keys = [space.variable(name) for name in names]
    children = breeding.breed(context, parents[[0] * 40], parents[[1] * 40], keys)
    inherited = sum(np.isin(space.evaluate(children)[x], space.evaluate(parents)[x]) for x in keys)
    assert len(children) >= breeding.SOLVER_CALLS and space.valid(children).all()
    assert inherited.min() >= len(keys) - 1
    assert ("solver" in vars(context)) == (guesses == 1)


def test_a_trade_reaches_a_deeper_tile_through_fewer_stages():
    plan, name = plan_for(TASK, "hopper"), "dense.wgmma.accumulator"
    full = config_with(plan, tile_i=128, tile_j=256, panels=1, stages=4, split=1, slots=0, multicast=1)
    start = np.array([plan.space.point(full)])
    deeper = list(plan.space.point(full | {f"{name}.panels": 2, f"{name}.stages": 2}))
    assert deeper in breeding.trades(plan.space, start).tolist()
    assert deeper not in breeding.neighbours(plan.space, start).tolist()


def test_a_flag_is_switched_along_with_all_that_it_needs():
    space = plan_for(gemm(4096, 4096, 4096), "mma").space
    mma = "dense.mma.accumulator"
    knobs = {
        "dense.tile_i": 128,
        "dense.tile_j": 256,
        "dense.position": 2,
        f"{mma}.k2": 4,
        f"{mma}.stages": 4,
    }
    knobs |= {f"{mma}.shared.warps_i": 2, f"{mma}.shared.warps_j": 4}
    positions = "A.shared.mma.matrix_a.position", "B.shared.mma.matrix_b.position"
    start = space.valid_point(knobs | dict.fromkeys(positions, 2))
    ahead = {f"{mma}.prefetch": 1, f"{mma}.k1": 4, f"{mma}.k2": 1} | dict.fromkeys(positions, 1)
    found = breeding.switches(space, np.array([start]))
    assert space.valid(found).all()
    assert list(space.valid_point(knobs | ahead)) in found.tolist()
