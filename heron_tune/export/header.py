"""The C header that launches an export, and a program that uses it."""

import hashlib
import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from string import Template

import numpy as np

from heron_tune.schedules.kernel import KEYS, ROWS, Launch, Size, TensorMap
from heron_tune.schedules.ops.problem import Tensor

from . import phases
from .manifest import ALIGNMENT, Export, layout_text

WORKSPACE_ALIGNMENT = 1024
REQUIRE_PREPARED = "\n  if (!kernel->weights[0]) return cudaErrorIllegalState; /* unprepared */"


def header_text(export: Export, name: str) -> str:
    # A packed copy of frozen weights lies with the workspaces, and its function is the first.
    tensors, kernel = export.tensors, phases.unprepared(export).kernel
    sizes = [size + -size % WORKSPACE_ALIGNMENT for _, size in kernel.workspaces]
    *starts, total = itertools.accumulate(sizes, initial=0)
    places = [x.name for x in tensors] + [workspace for workspace, _ in kernel.workspaces]
    words = np.frombuffer(kernel.cubin + bytes(-len(kernel.cubin) % 8), "<u8")
    blocks = [list(_launch(name, number, x, places)) for number, x in enumerate(kernel.launches)]
    packing = blocks.pop(0) if export.kernel.prepare else []
    given = {x.name: x.name for x in tensors}
    given |= {x.name: f"kernel->weights[{number}]" for number, x in enumerate(export.weight_tensors)}
    workspaces = [f"kernel->workspace + {x}" for x in starts]
    return _template("kernel.h.in").substitute(
        name=name,
        digest=hashlib.sha256(export.problem.encode() + kernel.cubin).hexdigest()[:16],
        problem=export.problem,
        capability=export.capability,
        least_sms=export.least_sms,
        alignment=ALIGNMENT,
        **_described(tensors),
        cubin=_wrapped(_listed(f"{word:#x}u" for word in words), indent=2),
        launch_count=len(kernel.launches),
        functions=_listed(f'"{x.function}"' for x in kernel.launches),
        shared_bytes=_listed(x.shared_bytes for x in kernel.launches),
        workspace_bytes=total,
        follows_others=int(export.kernel.follows_others),
        parameters=_parameters(export),
        addresses=_listed([*(f"(void*){x}" for x in given.values()), *workspaces]),
        launches=_indented(line for block in blocks for line in block),
        **_for_frozen_weights(export, name, packing, workspaces),
        **_for_run_time_lengths(export, name),
    )


def table_header_text(exports: Sequence[Export], name: str) -> str:
    """A header of its own for each kernel and each packing, and then the functions that choose among them."""
    last, packings = exports[-1], phases.packings(exports)
    kernels = {f"rows_{x.rows[0]}_{x.rows[-1]}": x for x in exports}
    copies = {copy: f"packed_{number}" for number, copy in enumerate(packings)}
    parts = {field: phases.prepared(x) for field, x in kernels.items()}
    parts |= {f"make_{field}": packings[copy] for copy, field in copies.items()}
    held = {x: f"kernel->weights[{number}]" for number, x in enumerate(last.weight_tensors)}
    held |= {copy: f"kernel->{field}" for copy, field in copies.items()}

    def launch(field: str, places: dict[Tensor, str]) -> str:
        arguments = [places.get(x, x.name) for x in parts[field].tensors]
        lengths = parts[field].lengths
        return f"{name}_{field}_launch({_listed([f'&kernel->{field}', *arguments, *lengths, 'stream'])})"

    fields = [f"{name}_{x}_t {x};" for x in parts] + [f"void* {x};" for x in copies.values()]
    load = [f"if (!error) error = {name}_{x}_load(&kernel->{x});" for x in parts]
    load += [f"if (!error) error = cudaMalloc(&{held[x]}, {_size(x.bytes)});" for x in copies]
    unload = [f"{name}_{x}_unload(&kernel->{x});" for x in parts]
    unload += [f"if ({held[x]}) cudaFree({held[x]});" for x in copies]
    prepare = require_prepared = ""
    if last.weights:
        fields.append(f"const void* weights[{len(last.weights)}]; /* as they were prepared */")
        calls = [launch(f"make_{field}", {copy: held[copy]}) for copy, field in copies.items()]
        packing = [f"{{ const cudaError_t error = {x}; if (error) return error; }}" for x in calls]
        prepare = _prepare_text(exports, name, packing, f"kernel->{next(iter(parts))}.library")
        require_prepared = REQUIRE_PREPARED
    return _template("table.h.in").substitute(
        name=name,
        digest=hashlib.sha256(last.problem.encode() + b"".join(x.kernel.cubin for x in exports)).hexdigest()[
            :16
        ],
        problem=last.problem,
        capability=last.capability,
        alignment=ALIGNMENT,
        least=exports[0].rows[0],
        most=last.rows[-1],
        **_described(last.tensors),
        length_parameters=_length_parameters(last),
        limits=_limits(name, _lengths(exports)),
        bytes_at=_bytes_at(last, name),
        parts="\n".join(header_text(x, f"{name}_{field}") for field, x in parts.items()),
        fields=_indented(fields),
        load=_indented(load),
        unload=_indented(unload),
        prepare=prepare,
        require_prepared=require_prepared,
        parameters=_parameters(last),
        dispatch=_indented(
            f"if (rows <= {x.rows[-1]}) return {launch(field, held)};" for field, x in kernels.items()
        ),
    )


def _described(tensors: Sequence[Tensor]) -> dict[str, object]:
    return {
        "tensor_lines": "\n".join(f" *   {x.name}: {layout_text(x).replace('[', ' [', 1)}" for x in tensors),
        "tensor_count": len(tensors),
        "tensor_bytes": _listed(_size(x.bytes) for x in tensors),
    }


def _parameters(export: Export) -> str:
    *inputs, output = (x.name for x in export.tensors if x.name not in export.weights)
    return _listed([*(f"const void* {x}" for x in inputs), f"void* {output}"])


def _for_run_time_lengths(export: Export, name: str) -> dict[str, str]:
    if not export.lengths:
        return dict.fromkeys(("length_parameters", "check_lengths", "bytes_at"), "") | {
            "bytes": f"{name}_bytes"
        }
    tests = " || ".join(f"{key} < {x[0]} || {key} > {x[-1]}" for key, x in export.lengths.items())
    sizes = (f"{name}_bytes_at({_listed([n, *export.lengths])})" for n in range(len(export.tensors)))
    return {
        "length_parameters": _length_parameters(export),
        "check_lengths": f"\n  const size_t bytes[] = {{{_listed(sizes)}}};"
        f"\n  if ({tests}) return cudaErrorInvalidValue;",
        "bytes_at": f"\n\n{_limits(name, export.lengths)}\n\n{_bytes_at(export, name)}",
        "bytes": "bytes",
    }


def _lengths(exports: Sequence[Export]) -> dict[str, range]:
    return {key: range(x.start, exports[-1].lengths[key].stop) for key, x in exports[0].lengths.items()}


def _length_parameters(export: Export) -> str:
    return "".join(f" int {x}," for x in export.lengths)


def _limits(name: str, lengths: dict[str, range]) -> str:
    limits = (f"{name}_least_{key} = {x[0]}, {name}_most_{key} = {x[-1]}" for key, x in lengths.items())
    return f"enum {{ {_listed(limits)} }};"


def _bytes_at(export: Export, name: str) -> str:
    def span(x: Tensor) -> str:
        if not x.strides:
            return _expression(math.prod(x.sizes, start=x.dtype.size), "size_t")
        steps = (
            f"({_expression(size, 'size_t')} - 1) * {_expression(stride, 'size_t')}"
            for size, stride in zip(x.sizes, x.strides, strict=True)
        )
        return f"{x.dtype.size} * (1 + {' + '.join(steps)})"

    return (
        _template("bytes_at.h.in")
        .substitute(
            name=name,
            parameters=_length_parameters(export).rstrip(","),
            sizes=",\n      ".join(map(span, export.tensors)),
        )
        .rstrip()
    )


def _expression(size: int | Size, kind: str) -> str:
    if isinstance(size, int):
        return _size(size)
    return " * ".join([*(f"({kind}){x}" for x in size.extents), _size(size.factor)]).removesuffix(" * 1u")


def _for_frozen_weights(
    export: Export, name: str, packing: list[str], workspaces: list[str]
) -> dict[str, str]:
    """The header's NAME_prepare, and the lines that go with it."""
    if not (weights := [x.name for x in export.weight_tensors]):
        return dict.fromkeys(("weights_field", "prepare", "require_prepared", "skip_packed"), "")
    held = [x.name for x in phases.held_tensors(export) if x.name in weights]
    if packing:
        given = [f"(void*){x.name}" if x.name in weights else "NULL" for x in export.tensors]
        packing = [f"void* addresses[] = {{{_listed(given + workspaces)}}};", "cudaError_t error;", *packing]
    unread = [n for n, x in enumerate(export.tensors) if x.name in weights and x.name not in held]
    return {
        "weights_field": f"\n  const void* weights[{len(weights)}]; /* as they were prepared */",
        "prepare": _prepare_text([export], name, packing, "kernel->library"),
        "require_prepared": REQUIRE_PREPARED,
        "skip_packed": "".join(
            f"\n    if (n == {n}) continue; /* only its packed copy is read */" for n in unread
        ),
    }


def _prepare_text(exports: Sequence[Export], name: str, packing: list[str], library: str) -> str:
    weights = [x.name for x in exports[0].weight_tensors]
    read = {x.name for export in exports for x in phases.held_tensors(export)}
    held = [x for x in weights if x in read]
    return _template("prepare.h.in").substitute(
        name=name,
        lifetime=f"Launches still read {_listed(held)}." if held else "After that, the weights may be freed.",
        parameters=_listed(f"const void* {x}" for x in weights),
        weights=_listed(weights),
        library=library,
        alignment=ALIGNMENT,
        packing=_indented(packing),
    )


def example_text(export: Export, name: str) -> str:
    def size(number: str) -> str:
        return (
            f"{name}_bytes_at({_listed([number, *export.lengths])})"
            if export.lengths
            else f"{name}_bytes[{number}]"
        )

    def read(length: str) -> Iterator[str]:
        variable, least, most = f'"{length.upper()}"', f"{name}_least_{length}", f"{name}_most_{length}"
        yield f"const int {length} = std::getenv({variable}) ? std::atoi(std::getenv({variable})) : {most};"
        yield f'require({length} >= {least} && {length} <= {most}, {variable}, "is out of range");'

    variables = " ".join(f"{x.upper()}=33" for x in export.lengths)
    tensors = {x.name: f"tensors[{number}]" for number, x in enumerate(export.tensors)}
    weights = _listed(tensors.pop(x.name) for x in export.weight_tensors)
    return _template("example.cu.in").substitute(
        name=name,
        capability=export.capability,
        files=" ".join(f"{x.name}.bin" for x in export.tensors),
        prepare=f'  check({name}_prepare(&kernel, {weights}, 0), "preparing");\n' if weights else "",
        arguments=_listed([*tensors.values(), *export.lengths]),
        lengths="".join(f"\n  {line}" for x in export.lengths for line in read(x)),
        lengths_note=variables
        and f"\n// The lengths are the most that it takes, or else:  {variables} ./example",
        input_bytes=size("n"),
        output_bytes=size("count - 1"),
    )


def _template(name: str) -> Template:
    return Template((resources.files(__package__) / "templates" / name).read_text("utf-8"))


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def _size(count: int) -> str:
    return f"{count}u" if count < 2**32 else f"{count}ull"


def _indented(lines: Iterable[str]) -> str:
    return "\n".join(f"  {line}" for line in lines)


def _launch(name: str, number: int, launch: Launch, places: list[str]) -> Iterator[str]:
    grid, storage = list(map(str, launch.grid)), "static const"
    yield f"{{ /* {launch.function} */"
    if tiles := launch.row_tiles:
        yield f"  const unsigned blocks = (({ROWS} - 1u) / {tiles.rows} + 1) * {tiles.blocks};"
        grid[0], storage = f"blocks < {grid[0]} ? blocks : {grid[0]}", "const"
    sizes = _listed([*grid, *launch.block, launch.shared_bytes, launch.cluster, int(launch.dependent)])
    yield f"  {storage} unsigned sizes[] = {{{sizes}}}; /* grid, block, shared, cluster, overlap */"
    yield f"  void* arguments[{len(launch.arguments)}];"
    for place, x in enumerate(launch.arguments):
        if x in (ROWS, KEYS):
            yield f"  arguments[{place}] = &{x};"
        elif isinstance(x, str):
            yield f"  arguments[{place}] = &addresses[{places.index(x)}];"
        else:
            assert isinstance(x, TensorMap)
            yield f"  CUtensorMap map{place} __attribute__((aligned(64)));"
            yield f"  arguments[{place}] = &map{place};"
            yield from (
                f"  {line}" for line in _encoding(x, f"&map{place}", f"addresses[{places.index(x.tensor)}]")
            )
    yield f"  error = {name}_enqueue_(kernel->functions[{number}], sizes, arguments, stream);"
    yield "  if (error) return error;"
    yield "}"


def _encoding(spec: TensorMap, target: str, address: str) -> Iterator[str]:
    def array(kind: str, name: str, values: Sequence[int | Size]) -> str:
        if any(isinstance(x, Size) for x in values):
            return f"  const {kind} {name}[] = {{{_listed(_expression(x, kind) for x in values)}}};"
        return f"  static const {kind} {name}[] = {{{_listed(values)}}};"

    yield "{"
    yield array("cuuint64_t", "shape", spec.shape)
    yield array("cuuint64_t", "strides", spec.byte_strides)
    yield array("cuuint32_t", "steps", spec.steps)
    if spec.window:
        yield from [array("int", "lower", spec.window.lower), array("int", "upper", spec.window.upper)]
        function, extents = "im2col", ["lower", "upper", *spec.box[::-1]]
    else:
        if spec.clips_box:
            most, columns = spec.box
            rows = f"(cuuint32_t)({ROWS} < {most} ? {ROWS} : {most})"
            yield f"  const cuuint32_t box[] = {{{columns}, {rows}}};"
        else:
            yield array("cuuint32_t", "box", spec.box_shape)
        function, extents = "tiled", ["box"]
    kind, *manner = spec.enumerators
    arguments = _listed(
        [target, kind, len(spec.shape), address, "shape", "strides", *extents, "steps", *manner]
    )
    yield from _wrapped(f"if (kernel->encode_{function}({arguments}))", indent=6).splitlines()
    yield from ["    return cudaErrorInvalidValue;", "}"]


def _wrapped(text: str, indent: int) -> str:
    return textwrap.fill(text, 104, initial_indent="  ", subsequent_indent=" " * indent)
