"""One layer of a GPTQ, AWQ or compressed-tensors checkpoint, read into codes, scales and zero points."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from heron_tune.schedules.dtypes import FLOAT8, Array
from heron_tune.schedules.errors import InputError, unknown

from .packed import (
    MIDPOINTS,
    PackedWeights,
    activation_type,
    as_array,
    is_floating,
    layout_of,
    packed,
    rounded,
)

logger = logging.getLogger("heron_tune")

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # which of a word's eight output channels each field holds
BLOCK = 128  # the side of a block of weights that share a scale


@dataclass(frozen=True)
class Unpacked:
    weight_dtype: str
    codes: Array  # uint8 [N, K]
    scales: Array  # [N, groups]
    zeros: Array | None  # uint8 [N, groups]
    g_idx: Array | None = None  # the group of each k


class Layer:
    """A layer's tensors, by the checkpoint's names. Each is checked as it is read."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = {name: x for name, x in tensors.items() if x is not None}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Array:
        if name not in self:
            raise InputError(f"the layer has no tensor named {name}")
        return as_array(self._tensors[name], name)

    def words(self, name: str, shape: tuple[int, int] | None = None) -> Array:
        if (words := self[name]).dtype not in (np.int32, np.uint32):
            raise InputError(f"{name} must be int32, and is {words.dtype}")
        return _matrix(name, words, shape)

    def scales(self, name: str) -> Array:
        if not is_floating(scales := self[name]):
            raise InputError(f"{name} must be float16, bfloat16 or float32, and is {scales.dtype}")
        return scales

    def g_idx(self, name: str, k: int, groups: int) -> Array | None:
        """Layers with no act-order may hold an empty tensor here, or one of -1."""
        if name not in self or not (g_idx := self[name]).size or (g_idx == -1).all():
            return None
        if g_idx.dtype.kind not in "iu" or g_idx.shape != (k,):
            raise InputError(f"{name} must be {k} integers, and is {g_idx.dtype} {list(g_idx.shape)}")
        if g_idx.min() < 0 or g_idx.max() >= groups:
            raise InputError(
                f"{name} runs from {g_idx.min()} to {g_idx.max()}, but there are {groups} groups"
            )
        return g_idx.astype(np.int64)


def _gptq(layer: Layer, zero_offset: int) -> Unpacked:
    qweight, qzeros = layer.words("qweight"), layer.words("qzeros")
    groups, n = _matrix("scales", scales := layer.scales("scales")).shape
    _matrix("qweight", qweight, (len(qweight), n))
    bits = _bits("qzeros", qzeros.shape[1], n)
    stored = _fields(_matrix("qzeros", qzeros, (groups, qzeros.shape[1])), bits)[:, :n]
    zeros = (stored + np.uint8(zero_offset)) & np.uint8(
        2**bits - 1
    )  # a zero point of 0 is stored as all ones
    if (stored == 2 ** (bits - 1) - 1 + zero_offset).all():
        logger.warning(
            "Every zero point is one off the middle, as when a symmetric checkpoint is read in the wrong "
            "format. Its config's checkpoint_format says whether it is gptq or gptq_v2."
        )
    codes = _fields(qweight.T, bits)
    return Unpacked(f"int{bits}", codes, scales.T, zeros.T, layer.g_idx("g_idx", codes.shape[1], groups))


def _awq(layer: Layer) -> Unpacked:
    def in_order(words: Array) -> Array:
        fields = _fields(words, 4).reshape(len(words), -1, 8)
        return fields[..., np.argsort(AWQ_ORDER)].reshape(len(words), -1).T

    qweight = layer.words("qweight")
    groups, n = _matrix("scales", scales := layer.scales("scales")).shape
    if 8 * qweight.shape[1] != n:
        raise InputError(
            f'AWQ\'s version "gemm" has qweight [K, N / 8] and scales [groups, N], in 4 bits; these are '
            f"{list(qweight.shape)} and {list(scales.shape)}"
        )
    return Unpacked("int4", in_order(qweight), scales.T, in_order(layer.words("qzeros", (groups, n // 8))))


def _compressed_tensors(layer: Layer) -> Unpacked:
    weight_dtype, codes = _pack_quantized(layer) if "weight_packed" in layer else _one_byte_each(layer)
    (n, k), scales = codes.shape, layer.scales("weight_scale")
    zeros = _signed_zeros(layer, weight_dtype, scales, n) if "weight_zero_point" in layer else None
    if scales.shape != (1, 1) and n > 1 and scales.shape == (-(-n // BLOCK), -(-k // BLOCK)):
        rows, g_idx = np.arange(n) // BLOCK, np.arange(k) // BLOCK
        return Unpacked(weight_dtype, codes, scales[rows], None if zeros is None else zeros[rows], g_idx)
    if scales.size != 1 and not (scales.ndim in (1, 2) and len(scales) == n and scales.size):
        raise InputError(
            f"weight_scale is {list(scales.shape)}, which is not one scale for the tensor, for each of its "
            f"{n} channels, for each group or for each {BLOCK} by {BLOCK} block"
        )

    def by_channel(x: Array) -> Array:
        return x.reshape(n, -1) if x.size > 1 else np.broadcast_to(x.reshape(1, 1), (n, 1))

    scales, zeros = by_channel(scales), None if zeros is None else by_channel(zeros)
    return Unpacked(weight_dtype, codes, scales, zeros, layer.g_idx("weight_g_idx", k, scales.shape[1]))


def _pack_quantized(layer: Layer) -> tuple[str, Array]:
    words, shape = layer.words("weight_packed"), layer["weight_shape"]
    if shape.dtype.kind not in "iu" or shape.shape != (2,) or shape[0] != len(words) or shape[1] < 1:
        raise InputError(f"weight_shape must be [{len(words)}, K], and is {shape.tolist()!r:.80}")
    bits = _bits("weight_packed", words.shape[1], k := int(shape[1]))
    return f"int{bits}", _fields(words, bits)[:, :k]


def _one_byte_each(layer: Layer) -> tuple[str, Array]:
    if "weight" not in layer:
        raise InputError("the layer has neither weight_packed nor weight")
    weight = _matrix("weight", layer["weight"])
    if weight.dtype == np.int8:
        return "int8", weight.view(np.uint8) ^ np.uint8(128)
    if weight.dtype == FLOAT8.numpy:
        return "fp8", weight.view(np.uint8)
    raise InputError(
        f"weight must be int8 or float8_e4m3fn, and is {weight.dtype}; `quantize` rounds plain ones"
    )


def _signed_zeros(layer: Layer, weight_dtype: str, scales: Array, n: int) -> Array | None:
    """They are packed along N beside packed weights, and are otherwise shaped like the scales."""
    name = "weight_zero_point"
    if weight_dtype == "fp8":
        if layer[name].astype(np.float32).any():
            raise InputError(f"fp8 weights have no zero points, but {name} is not all zero")
        return None
    midpoint, zeros = MIDPOINTS[weight_dtype], layer[name]
    if zeros.dtype != np.int8 and "weight_packed" in layer and scales.size > 1:
        bits = midpoint.bit_length()
        words = layer.words(name, (-(-n * bits // 32), max(scales.size // n, 1)))
        return _fields(words.T, bits)[:, :n].T
    if zeros.dtype.kind != "i" or (zeros.shape != scales.shape and (zeros.size, scales.size) != (1, 1)):
        raise InputError(
            f"{name} must be signed integers of weight_scale's shape, {list(scales.shape)}, and is "
            f"{zeros.dtype} {list(zeros.shape)}"
        )
    if zeros.min() < -midpoint or zeros.max() >= midpoint:
        raise InputError(f"{name} runs from {zeros.min()} to {zeros.max()}, which {weight_dtype} cannot hold")
    return np.asarray(zeros.astype(np.int16) + midpoint, np.uint8)


@dataclass(frozen=True)
class Format:
    read: Callable[[Layer], Unpacked]
    names: Sequence[str]  # of all the tensors that a layer may have, but for its bias
    scales: str  # the one that every quantised layer has


_GPTQ = "qweight", "qzeros", "scales", "g_idx"
_COMPRESSED = "weight_packed", "weight_shape", "weight", "weight_scale", "weight_zero_point", "weight_g_idx"
FORMATS = {
    "gptq": Format(functools.partial(_gptq, zero_offset=1), _GPTQ, "scales"),
    "gptq_v2": Format(functools.partial(_gptq, zero_offset=0), _GPTQ, "scales"),
    "awq": Format(_awq, _GPTQ[:3], "scales"),
    "compressed-tensors": Format(_compressed_tensors, _COMPRESSED, "weight_scale"),
}


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise unknown("format", name, FORMATS)
    return FORMATS[name]


def pack_weights(
    tensors: Mapping[str, Any], format: str, *, group_size: int | None = None, dtype: Any = None
) -> PackedWeights:
    """Repack one layer of a quantised checkpoint. Its codes and zero points are kept exactly.

    `tensors` are NumPy or PyTorch arrays by the checkpoint's names, such as `qweight`; a `bias` is ignored.
    `format` is "gptq", "gptq_v2", "awq" or "compressed-tensors". The number of bits follows from the shapes.
    So does `group_size`, unless the last group is short and there is no `g_idx`. `dtype` is that of the
    activations, float16 or bfloat16, and is by default that of the scales.

    Raises InputError, naming the tensor, if they are not such a layer.
    """
    known = format_named(format)
    if not isinstance(tensors, Mapping):
        raise InputError(f"tensors must map names to arrays, and is a {type(tensors).__name__}")
    if strangers := [name for name in tensors if name not in (*known.names, "bias")]:
        raise unknown(f"{format} tensor", strangers[0], known.names)
    layer = known.read(Layer(tensors))
    g_idx = _groups_of(layer, group_size)
    # With act-order a group's columns are scattered, and sorting brings them together.
    order = np.argsort(g_idx, kind="stable") if (np.diff(g_idx) < 0).any() else None
    codes, g_idx = (layer.codes, g_idx) if order is None else (layer.codes.take(order, axis=1), g_idx[order])
    # Groups of unequal sizes are cut into equal ones, which repeat their scales.
    sizes = np.bincount(g_idx)
    if (size := int(np.gcd.reduce(sizes))) % 16 and size < len(g_idx):
        found = ", ".join(map(str, np.unique(sizes[sizes > 0])[:8]))
        raise InputError(f"the size of every group must be a multiple of 16, and these have {found} weights")
    scales = rounded(layer.scales[:, g_idx[::size]], activation_type(dtype, layer.scales.dtype))
    zeros = None  # symmetric weights need none, and their kernels load less
    if layer.zeros is not None and (layer.zeros != MIDPOINTS[layer.weight_dtype]).any():
        zeros = layer.zeros[:, g_idx[::size]]
    layout = layout_of(layer.weight_dtype, size, zeros is not None, len(g_idx), len(codes))
    return packed(layout, codes, scales, zeros, order)


def _groups_of(layer: Unpacked, group_size: int | None) -> Array:
    """The group of each k. Configs write one group for the whole channel as -1, and ours as 0."""
    k, groups = layer.codes.shape[1], layer.scales.shape[1]
    if group_size is not None:
        if not isinstance(group_size, int | np.integer) or group_size < -1:
            raise InputError(f"group_size must be a whole number, and is {group_size!r:.80}")
        group_size = group_size if group_size > 0 else k
        if (needed := -(-k // group_size)) != groups:
            raise InputError(f"K = {k} makes {needed} groups of {group_size}, but the scales have {groups}")
    if layer.g_idx is not None:
        return layer.g_idx
    # K = 192 in two groups might be 96 and 96, or 128 and 64. Only a power of two leaves no doubt.
    if group_size is None and groups > 1 and (k % groups or _may_end_short(k, groups)):
        raise InputError(f"the shapes do not say how K = {k} falls into {groups} groups; give group_size")
    return np.arange(k) // (group_size or k // groups)


def _may_end_short(k: int, groups: int) -> bool:
    """Whether the next power of two would make as many groups, with a short one last."""
    usual = 1 << (k // groups - 1).bit_length()
    return usual != k // groups and -(-k // usual) == groups


def _matrix(name: str, array: Array, shape: tuple[int, int] | None = None) -> Array:
    if array.ndim != 2 or not array.size or array.shape != (shape or array.shape):
        wanted = f"{list(shape)}, to match the other tensors" if shape else "a matrix that is not empty"
        raise InputError(f"{name} must be {wanted}, and is {list(array.shape)}")
    return array


def _bits(name: str, words: int, values: int) -> int:
    for bits in (4, 8):
        if words == -(-values * bits // 32):
            return bits
    raise InputError(
        f"{name} has {words} words for {values} values, which is {32 * words / values:.3g} bits each; "
        "only 4 and 8 bits are supported"
    )


def _fields(words: Array, bits: int) -> Array:
    """The fields of each row's words, lowest bits first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], axis=-1).reshape(len(words), -1)
