"""The phases of an export with frozen weights. Each is an ordinary export, with no prepare step."""

from collections.abc import Sequence
from dataclasses import replace

from heron_tune.schedules.dtypes import INT8
from heron_tune.schedules.ops.problem import Tensor

from .manifest import Export


def unprepared(export: Export) -> Export:
    """It takes all the inputs, and packs the weights again on every call."""
    kernel, prepare = export.kernel, export.kernel.prepare
    if not prepare:
        return export
    workspaces = (*kernel.workspaces, (prepare.packed, prepare.bytes))
    return replace(
        export, kernel=replace(kernel, launches=kernel.all_launches, workspaces=workspaces, prepare=None)
    )


def packing(export: Export) -> Export | None:
    """From the weights to the bytes of their packed copy. None if the kernel reads them where they lie."""
    if not (prepare := export.kernel.prepare):
        return None
    kernel = replace(export.kernel, launches=(prepare.launch,), workspaces=(), prepare=None)
    tensors = *export.weight_tensors, Tensor(prepare.packed, (prepare.bytes,), INT8)
    return replace(export, tensors=tensors, kernel=kernel, weights=(), rows=range(0))


def packings(exports: Sequence[Export]) -> dict[Tensor, Export]:
    """Each distinct packed copy that the kernels of one table read, and the export that makes it.

    A copy of a matrix has k contiguous, and only the padding of its rows can differ. So two copies of one
    name and one size have one layout.
    """
    return {x.tensors[-1]: x for x in map(packing, exports) if x}


def held_tensors(export: Export) -> list[Tensor]:
    """What is the same on every call: the weights that a call still reads, and then any packed copy."""
    read = set[str]().union(*(launch.tensors for launch in export.kernel.launches))
    once = packing(export)
    return [x for x in (once.tensors if once else export.weight_tensors) if x.name in read]


def prepared(export: Export) -> Export:
    """It takes the `held_tensors`, and then the inputs that are not weights."""
    others = (x for x in export.tensors if x.name not in export.weights)
    kernel = replace(export.kernel, prepare=None)
    return replace(export, tensors=(*held_tensors(export), *others), kernel=kernel, weights=())
