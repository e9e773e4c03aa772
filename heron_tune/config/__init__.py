"""Configs: Heron's JSON, the same in YAML, or a dictionary."""

from .cases import Case
from .settings import Settings, settings_from
from .workload import Workload, load_workload

__all__ = ["Case", "Settings", "Workload", "load_workload", "settings_from"]
