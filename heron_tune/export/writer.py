"""Build a schedule, and write the files of its export."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from heron_tune.measure.build.compiler import build_kernel
from heron_tune.measure.build.nvrtc import CompileError
from heron_tune.schedules.errors import InputError, JobError
from heron_tune.support.files import replace_files
from heron_tune.trial import Candidate

from .header import example_text, header_text, table_header_text
from .manifest import MANIFEST, Export, manifest_text, read_exports

HEADER, EXAMPLE = "kernel.h", "example.cu"


def built(candidate: Candidate) -> Export:
    problem, hardware = candidate.task.problem, candidate.task.hardware
    if problem.platform != "tensorcore":
        raise InputError(f"only GPU kernels are exported, and {problem} is for {problem.platform}")
    try:
        return Export.of(candidate, build_kernel(candidate))
    except CompileError as error:
        raise JobError(f"the kernel of {problem} does not compile for {hardware.arch}: {error}") from None


def write_export(folder: Path, prefix: str, export: Export, origin: dict[str, Any]) -> None:
    write_exports(folder, prefix, [export], origin)


def write_exports(folder: Path, prefix: str, exports: Sequence[Export], origin: dict[str, Any]) -> None:
    """Replace any earlier export in `folder`, but no other file. The C symbols start with `prefix`.

    `exports` are one static kernel, or the kernels of a range of M in their order.
    """
    last = exports[-1]
    files: dict[str, str | bytes] = {
        MANIFEST: manifest_text(exports, origin),
        **_kernel_files(exports),
        HEADER: table_header_text(exports, prefix) if last.rows else header_text(last, prefix),
        EXAMPLE: example_text(last, prefix),
    }
    outdated: set[str] = set()
    with contextlib.suppress(InputError):
        outdated = _kernel_files(read_exports(folder)).keys() - files.keys()
    replace_files({folder / file: content for file, content in files.items()}, signature=b'"cubin_sha256"')
    for file in outdated:
        with contextlib.suppress(OSError):
            (folder / file).unlink()


def _kernel_files(exports: Sequence[Export]) -> dict[str, str | bytes]:
    cubins = {f"{x.stem}.cubin": x.kernel.cubin for x in exports}
    return {**cubins, **{f"{x.stem}.cu": x.kernel.source for x in exports}}
