"""`schedules/`, `cost_model/` and `configs/` install inside `heron_tune`.

At the top level, a user's own `schedules.py` would shadow ours. In a checkout, links inside
`heron_tune/` give the same import paths.
"""

from pathlib import Path

from setuptools import setup

INSIDE = ("schedules", "cost_model", "configs")
folders = {"heron_tune.configs": "configs"}
for top in ("heron_tune", "schedules", "cost_model"):
    for marker in Path(top).rglob("__init__.py"):
        parts = marker.parent.parts
        if top != "heron_tune":
            folders[".".join(("heron_tune", *parts))] = marker.parent.as_posix()
        elif not set(parts[1:2]) & set(INSIDE):
            folders[".".join(parts)] = marker.parent.as_posix()

setup(
    packages=sorted(folders),
    package_dir=folders,
    package_data={
        "": ["*.json", "*.yaml", "*.cu", "*.css", "*.cuh", "shipped/*/*", "templates/*", "py.typed"]
    },
    include_package_data=False,
)
