"""How to tune. Each setting has one name, as a config key, a flag and a keyword of the API."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from heron_tune.schedules.hardware import preset

from . import values

PLATFORMS = ("tensorcore",)
FAMILIES = ("auto", "wmma", "mma", "hopper")
METHODS = ("CGA", "CRAND")
RUNNERS = ("auto", "gpu", "estimate")
CACHE_MODES = ("warm", "cold")
MODEL_DEVICES = ("auto", "cpu", "cuda")


def _setting(default: Any, read: Callable[[Any], Any]) -> Any:
    return dataclasses.field(default=default, metadata={"read": read})


def _gpu(value: Any) -> str:
    preset(name := values.text(value))
    return name


def _seconds(value: Any) -> float:
    return min(values.positive(value), 1e6)  # the system's timers overflow on far larger ones


@dataclass(frozen=True)
class Settings:
    platform: str = _setting("tensorcore", values.one_of("platform", PLATFORMS))
    out_name: str = _setting("out", values.text)
    method: str = _setting("CGA", values.one_of("method", METHODS))
    family: str = _setting("auto", values.one_of("family", FAMILIES))
    max_trials: int = _setting(512, values.whole)  # for each case, counting those in its log
    time_budget: float | None = _setting(None, _seconds)  # for all cases together
    seed: int = _setting(0, values.index)
    runner: str = _setting("auto", values.one_of("runner", RUNNERS))
    gpu: str | None = _setting(None, _gpu)
    device_id: int = _setting(0, values.index)
    cache: str = _setting("warm", values.one_of("cache mode", CACHE_MODES))
    cost_model_device: str = _setting("auto", values.one_of("cost model device", MODEL_DEVICES))
    runner_number: int = _setting(1, values.whole)  # calls in one timing, at least
    runner_repeat: int = _setting(5, values.whole)  # timings, at least
    runner_timeout: float = _setting(20.0, _seconds)
    build_timeout: float = _setting(60.0, _seconds)
    start_id: int = _setting(0, values.index)
    end_id: int | None = _setting(None, values.index)
    temperature: float | None = _setting(None, values.positive)  # Heron's; neither method uses it

    @property
    def cold(self) -> bool:
        return self.cache == "cold"


_READERS = {field.name: field.metadata["read"] for field in dataclasses.fields(Settings)}
KEYS = tuple(_READERS)


def settings_from(given: Mapping[str, Any], base: Settings | None = None) -> Settings:
    read = {}
    for key, value in values.keyed(given, KEYS).items():
        with values.located(key):
            read[key] = _READERS[key](value)
    return dataclasses.replace(base or Settings(), **read)
