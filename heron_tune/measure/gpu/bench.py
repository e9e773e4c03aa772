"""The measuring process's work: check a kernel, then time it."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from heron_tune.schedules.errors import JobError
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import TestData, data_at, lengths_text, make_test_data, one_period
from heron_tune.trial import Cause, Failure, Outcome

from .driver import DeviceMemory, checked, cu, open_device
from .launch import LoadedKernel
from .references import StoredData
from .tensors import TensorSets, reference_bytes, set_bytes, shorter_calls, tool
from .timing import Graph, Stopwatch, Timing, mean_of

TRIAL_REPLAY, RACE_REPLAY = 300e-6, 1.5e-3  # seconds that one replay of a fast kernel should take
RACE_SECONDS = 0.8  # long enough for the clock to settle under load
SETTLING_SHARE = 0.5  # of a turn under sustained load: it is not timed, as the clock is still on its way
WARM_UP_SECONDS, IDLE_SECONDS = 0.1, 0.5  # a GPU that has idled this long is warmed up
PAUSE_CLOCKS = 400_000
LAUNCH_SECONDS = 2e-6
MAX_CALLS = 256  # in one graph
MAX_SETS, MAX_SETS_BYTES = 128, 4 * 2**30
MEMORY_SHARE, MAX_BENCHES_BYTES = 0.5, 32 * 2**30  # of the GPU's free memory, for all benches
ROUGHLY_TIMED = 3  # a kernel that is this many times slower than the best so far gets only a short timing


@dataclass(frozen=True)
class BenchOptions:
    ordinal: int = 0
    cold: bool = False
    calls: int = 1  # at least, in one replay
    rounds: int = 5  # replays, at least


def require_memory(task: Task, available: int) -> None:
    if (needed := least_bytes(task)) > available:
        sizes = ", ".join(f"{tensor.name} {tensor.bytes / 2**30:.2f}" for tensor in task.tensors)
        raise JobError(
            f"{task.problem} needs {needed / 2**30:.2f} GiB of GPU memory ({sizes}, the reference "
            f"{reference_bytes(task) / 2**30:.2f}), and {task.hardware.name} has {available / 2**30:.2f}"
        )


def least_bytes(task: Task) -> int:
    return _bench_bytes(task) + _sweep_bytes(task.hardware)


def _bench_bytes(task: Task, sets: int = 1) -> int:
    shorter = sum(set_bytes(x) + reference_bytes(task) for x in shorter_calls(task).values())
    return sets * set_bytes(task) + reference_bytes(task) + shorter


def _sweep_bytes(hardware: Hardware) -> int:
    return 3 * hardware.l2_bytes


def _calls_in(replay_seconds: float, task: Task, options: BenchOptions) -> int:
    """The same for every kernel of a task, so that all bear the same share of a graph's launch."""
    memory_seconds = task.bytes / (task.hardware.bandwidth_gbs * 1e9) if options.cold else 0
    fastest = LAUNCH_SECONDS + max(task.flops / task.peak_flops, memory_seconds)
    return min(max(math.ceil(replay_seconds / fastest), options.calls), MAX_CALLS)


def _sets_for(task: Task, options: BenchOptions, free: int) -> int:
    """With a cold cache, one for each call of a race, as far as memory allows."""
    if not options.cold:
        return 1
    room = min((free - reference_bytes(task)) // 2, MAX_SETS_BYTES) // set_bytes(task)
    return max(min(_calls_in(RACE_REPLAY, task, options), room, MAX_SETS), 1)


class _Device:
    """What all the benches of a process share: a stream, its stopwatch, and the means to empty L2."""

    def __init__(self, hardware: Hardware, ordinal: int) -> None:
        open_device(ordinal)
        self.stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._stopwatch = Stopwatch(self.stream)
        self._zeros = DeviceMemory(_sweep_bytes(hardware), fill=0)
        sweep = tool(hardware, "sweep", self._zeros.address, self._zeros.size // 16)
        self._sweep, self._pause = (
            functools.partial(sweep, self.stream),
            tool(hardware, "pause", PAUSE_CLOCKS),
        )
        self._reading = DeviceMemory(16, fill=0)
        self._read_clocks = tool(hardware, "read_clocks", self._reading.address)
        self._last_used = -math.inf

    def warm_up(self) -> None:
        """An idle GPU's clock is low."""
        start = time.perf_counter()
        if start - self._last_used > IDLE_SECONDS:
            while time.perf_counter() - start < WARM_UP_SECONDS:
                self.time([self._sweep], 1, 20, cold=False)

    def time(
        self, replays: Sequence[Callable[[], None]], calls: int, rounds: int, cold: bool
    ) -> list[Timing]:
        # The queue fills during the pause, so that no timing includes a wait for Python.
        self._pause(self.stream)
        timings = self._stopwatch.time(replays, calls, rounds, self._sweep if cold else None)
        self._last_used = time.perf_counter()
        return timings

    def clocks_and_nanoseconds(self) -> list[int]:
        self._read_clocks(self.stream)
        checked(cu.cuStreamSynchronize(self.stream))
        return [int(x) for x in self._reading.read("uint64")]


_device = functools.cache(_Device)


def _free_bytes() -> int:
    free: int = checked(cu.cuMemGetInfo())[0]
    return free


class Bench:
    """Warm: every call uses one set of tensors. Cold: L2 is emptied, and each call has its own set."""

    def __init__(self, task: Task, options: BenchOptions, data: TestData | None = None) -> None:
        self._device = _device(task.hardware, options.ordinal)
        free = _free_bytes()
        require_memory(task, free + _sweep_bytes(task.hardware))
        self._task, self._options, self.stream = task, options, self._device.stream
        self._best = math.inf
        sets = _sets_for(task, options, free)
        self._most_calls = sets if options.cold else MAX_CALLS
        data = data or make_test_data(one_period(task))
        self.tensors = TensorSets(task, data, sets)
        self._shorter = {
            lengths: TensorSets(call, data_at(task, data, *lengths), 1)
            for lengths, call in shorter_calls(task).items()
        }
        self.bytes = _bench_bytes(task, sets)
        self._device.warm_up()

    @property
    def race_calls(self) -> int:
        return self._calls(RACE_REPLAY)

    def _calls(self, replay_seconds: float) -> int:
        return min(_calls_in(replay_seconds, self._task, self._options), self._most_calls)

    def graph(self, kernel: LoadedKernel, calls: int, rows: int = 0) -> Graph:
        """Run-time lengths are the most that they may be, unless M is `rows`."""
        most_rows, keys = self._task.problem.most
        return self._graph(kernel, calls, self.tensors, rows or most_rows, keys)

    def _graph(self, kernel: LoadedKernel, calls: int, tensors: TensorSets, rows: int, keys: int) -> Graph:
        # With a cold cache, a packed copy of frozen weights must have left L2 before a call reads it again.
        sets = kernel.prepared(tensors.addresses[:calls], self.stream, _sweep_bytes(self._task.hardware))
        bound = [kernel.bind(addresses, rows, keys) for addresses in sets]

        def enqueue() -> None:
            for index in range(calls):
                for launch in bound[index % len(bound)]:
                    launch(self.stream)

        return Graph(self.stream, enqueue)

    def fault(self, replay: Callable[[], None], rows: int = 0) -> str | None:
        """Run `replay` on a poisoned output, and say what is wrong with the result."""
        self.tensors.poison_output(self.stream)
        replay()
        return self.tensors.fault(self.stream, rows)

    def time(self, replays: Sequence[Callable[[], None]], calls: int, rounds: int) -> list[Timing]:
        return self._device.time(replays, calls, rounds, self._options.cold)

    def race(self, replays: Sequence[Callable[[], None]], seconds: float = RACE_SECONDS) -> list[Timing]:
        """Time replays of `race_calls` calls each against one another."""
        calls = self.race_calls
        turn = calls * sum(timing.seconds for timing in self.time(replays, calls, 2))
        return self._clocked(replays, min(max(round(seconds / turn), self._options.rounds), 200))

    def fastest(
        self, replays: Sequence[Callable[[], None]], seconds: float = RACE_SECONDS
    ) -> Callable[[], None]:
        times = [timing.seconds for timing in self.race(replays, seconds)]
        return replays[times.index(min(times))]

    def sustain(self, replays: Sequence[Callable[[], None]], seconds: float) -> list[Timing]:
        """Time each replay under its own load, in two turns each, which together take `seconds`.

        In a race all run at one clock. Here, at the power limit, one that needs less energy gets a higher.
        The second round of turns goes in reverse, which cancels the drift as the card warms up.
        """
        calls, order, turns = self.race_calls, [*replays, *reversed(replays)], []
        for replay in order:
            rounds = seconds / len(order) / (calls * self.time([replay], calls, 1)[0].seconds)
            self.time([replay], calls, math.ceil(SETTLING_SHARE * rounds))
            turns += self._clocked([replay], math.ceil((1 - SETTLING_SHARE) * rounds))
        return [mean_of(pair) for pair in zip(turns[: len(replays)], reversed(turns), strict=False)]

    def _clocked(self, replays: Sequence[Callable[[], None]], rounds: int) -> list[Timing]:
        before = self._device.clocks_and_nanoseconds()
        timings = self.time(replays, self.race_calls, rounds)
        after = self._device.clocks_and_nanoseconds()
        clocks, nanoseconds = after[0] - before[0], after[1] - before[1]
        return [replace(x, clock_mhz=1e3 * clocks / nanoseconds if nanoseconds else None) for x in timings]

    def measure(self, kernel: Kernel) -> Outcome:
        loaded = LoadedKernel(kernel)
        once = self.graph(loaded, 1)
        if fault := self.fault(once):
            return _wrong(fault)
        for lengths, fault in self._shorter_faults(kernel, loaded):
            if fault:
                return _wrong(f"at {lengths_text(self._task, *lengths)}, {fault}")
        (timing,) = self.time([once], 1, 3)
        if timing.seconds < ROUGHLY_TIMED * self._best + 20 * LAUNCH_SECONDS:
            calls = self._calls(TRIAL_REPLAY)
            replay = self.graph(loaded, calls)
            # Once more, back to back: that shows races, and a workspace left unfit for the next call.
            if fault := self.fault(replay):
                return _wrong(fault)
            (timing,) = self.time([replay], calls, self._options.rounds)
        self._best = min(self._best, timing.seconds)
        return Outcome(timing.seconds, timing.spread)

    def _shorter_faults(
        self, kernel: Kernel, loaded: LoadedKernel
    ) -> Iterator[tuple[tuple[int, int], str | None]]:
        """What is wrong at each of some run-time lengths below the most."""
        if self._task.tensors[-1].follows_rows:
            for rows in kernel.edges_of(self._task.problem.rows):
                yield (rows, 0), self.fault(self.graph(loaded, 1, rows), rows)
        for lengths, tensors in self._shorter.items():
            replay = self._graph(loaded, 1, tensors, *lengths)
            tensors.poison_output(self.stream)
            replay()
            yield lengths, tensors.fault(self.stream)


def _wrong(fault: str) -> Outcome:
    return Outcome(failure=Failure(Cause.WRONG_RESULT, fault))


# The tuner calls the four functions below. The last bench here is the one prepared last, and in use.
_benches: dict[Task, Bench] = {}


def start(hardware: Hardware, ordinal: int) -> None:
    """Create the CUDA context and compile the tools, which takes a second or two."""
    _device(hardware, ordinal)


def prepare(task: Task, options: BenchOptions, data: StoredData | None, keep_others: bool) -> None:
    """Switch to the task's bench, which costs nothing if it is still held."""
    if task not in _benches:
        if keep_others:
            _make_room(task, options)
        else:
            _benches.clear()
        _benches[task] = Bench(task, options, data.load() if data else None)
    _benches[task] = _benches.pop(task)


def measure(kernels: Sequence[Kernel]) -> list[Outcome]:
    return [_in_use().measure(kernel) for kernel in kernels]


def race(kernels: Sequence[Kernel], seconds: float = RACE_SECONDS, sustained: bool = False) -> list[Outcome]:
    bench = _in_use()
    loaded = [LoadedKernel(kernel) for kernel in kernels]
    replays = [bench.graph(kernel, bench.race_calls) for kernel in loaded]
    timings = bench.sustain(replays, seconds) if sustained else bench.race(replays, seconds)
    return [Outcome(x.seconds, x.spread, clock_mhz=x.clock_mhz, sustained=sustained) for x in timings]


def _in_use() -> Bench:
    return next(reversed(_benches.values()))


def _make_room(task: Task, options: BenchOptions) -> None:
    """Free the benches that were used longest ago, until the task's fits beside the rest."""
    while _benches:
        free, held = _free_bytes(), sum(bench.bytes for bench in _benches.values())
        needed = _bench_bytes(task, _sets_for(task, options, free + held))
        if held + needed <= min(MEMORY_SHARE * (free + held), MAX_BENCHES_BYTES):
            return
        del _benches[next(iter(_benches))]
