"""TVM imports PyTorch wherever it is installed, which costs each process seconds and 500 MB."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _BlindToTorch(PathFinder):
    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if fullname == "torch" else super().find_spec(fullname, path, target)


def keep_torch_out() -> None:
    """Make it look uninstalled, in a process of our own. A None in sys.modules would crash SciPy."""
    sys.meta_path[:] = [_BlindToTorch if finder is PathFinder else finder for finder in sys.meta_path]
