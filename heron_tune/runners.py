"""Choose the runner that the settings and this machine allow."""

import logging

from heron_tune.config import Settings
from heron_tune.measure.estimate_runner import EstimateRunner
from heron_tune.measure.gpu.bench import BenchOptions
from heron_tune.measure.gpu.probe import Gpu, NoGpuError, find_gpu
from heron_tune.measure.gpu_runner import GpuRunner
from heron_tune.measure.runner import Runner
from heron_tune.schedules.errors import JobError
from heron_tune.schedules.hardware import Hardware, preset

logger = logging.getLogger("heron_tune")

DEFAULT_GPU = "h100"
FEWEST_TIMINGS = 5  # for a median and a spread; Heron's configs ask for two


def open_runner(settings: Settings, stand_in: Hardware | None = None) -> Runner:
    """Without a GPU, estimates are for `settings.gpu`, or else `stand_in`, or else an H100."""
    hardware = preset(settings.gpu) if settings.gpu else stand_in or preset(DEFAULT_GPU)
    if gpu := _real_gpu(settings, hardware):
        rounds = max(settings.runner_repeat, FEWEST_TIMINGS)
        options = BenchOptions(settings.device_id, settings.cold, settings.runner_number, rounds)
        return GpuRunner(gpu, options, settings.build_timeout, settings.runner_timeout)
    return EstimateRunner(hardware, settings.cold, settings.build_timeout)


def target_hardware(settings: Settings) -> Hardware:
    """For commands that time nothing: `settings.gpu`, or else this machine's, or else an H100."""
    try:
        return preset(settings.gpu) if settings.gpu else find_gpu(settings.device_id).hardware
    except NoGpuError:
        return preset(DEFAULT_GPU)


def _real_gpu(settings: Settings, stand_in: Hardware) -> Gpu | None:
    if settings.runner == "estimate":
        return None
    try:
        gpu = find_gpu(settings.device_id)
    except NoGpuError as reason:
        if settings.runner == "gpu":
            raise JobError(
                f"no GPU to measure on: {reason}. With --runner auto, times are estimated"
            ) from None
        logger.warning("No GPU: %s. Every figure below is an estimate for the %s.", reason, stand_in.name)
        return None
    if settings.gpu and stand_in.model != gpu.hardware.model:
        logger.warning(
            "Measuring on the %s. For --gpu %s, add --runner estimate.", gpu.hardware.name, settings.gpu
        )
    return gpu
