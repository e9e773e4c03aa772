"""Random layers in each checkpoint format, and their weights unpacked one element at a time."""

import ml_dtypes
import numpy as np

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(rng, *shape):
    return rng.integers(-(2**31), 2**31, shape, np.int32)


def scales(rng, *shape, dtype=np.float16):
    return rng.uniform(0.005, 0.02, shape).astype(dtype)


def field(word, index, bits):
    return int(word) >> bits * index & 2**bits - 1


def each(n, k, weight, dtype=np.float16):
    return np.array([[weight(row, column) for column in range(k)] for row in range(n)]).astype(dtype)


def gptq(bits=4, k=96, n=24, group=32, v2=False, act_order=False):
    rng, per, groups = np.random.default_rng(0), 32 // bits, -(-k // group)
    g_idx = np.arange(k, dtype=np.int32) // group
    t = {"qweight": words(rng, k // per, n), "qzeros": words(rng, groups, n // per)}
    t |= {"scales": scales(rng, groups, n), "g_idx": rng.permutation(g_idx) if act_order else g_idx}
    t["qzeros"][0, 0] = -1  # in version 1, these zero points are 0

    def weight(row, column):
        g = t["g_idx"][column]
        code = field(t["qweight"][column // per, row], column % per, bits)
        zero = (field(t["qzeros"][g, row // per], row % per, bits) + (0 if v2 else 1)) % 2**bits
        return (code - zero) * float(t["scales"][g, row])

    return t, each(n, k, weight)


def awq(k=96, n=24, group=32):
    rng, groups = np.random.default_rng(1), -(-k // group)
    t = {
        "qweight": words(rng, k, n // 8),
        "qzeros": words(rng, groups, n // 8),
        "scales": scales(rng, groups, n),
    }

    def weight(row, column):
        place, g = AWQ_ORDER.index(row % 8), column // group
        code, zero = (
            field(t["qweight"][column, row // 8], place, 4),
            field(t["qzeros"][g, row // 8], place, 4),
        )
        return (code - zero) * float(t["scales"][g, row])

    return t, each(n, k, weight)


def pack_quantized(bits=4, k=96, n=21, group=32, symmetric=False, act_order=False):
    rng, per, groups, offset = np.random.default_rng(2), 32 // bits, k // group, 2 ** (bits - 1)
    t = {"weight_packed": words(rng, n, -(-k // per)), "weight_shape": np.array([n, k])}
    t["weight_scale"] = scales(rng, n, groups, dtype=ml_dtypes.bfloat16)
    if not symmetric:
        t["weight_zero_point"] = words(rng, -(-n // per), groups)
    if act_order:
        t["weight_g_idx"] = rng.permutation(np.arange(k) // group)

    def weight(row, column):
        g = t["weight_g_idx"][column] if act_order else column // group
        value = field(t["weight_packed"][row, column // per], column % per, bits) - offset
        zero = 0 if symmetric else field(t["weight_zero_point"][row // per, g], row % per, bits) - offset
        return (value - zero) * float(t["weight_scale"][row, g])

    return t, each(n, k, weight, ml_dtypes.bfloat16)


def one_byte_each(kind="int8", k=64, n=19, covers=(1, 64), symmetric=True):
    """One scale `covers` so many rows and columns."""
    rng, shape = np.random.default_rng(3), (-(-n // covers[0]), -(-k // covers[1]))
    stored = rng.integers(-128, 128, (n, k), np.int8)
    t = {"weight": stored if kind == "int8" else stored.astype(ml_dtypes.float8_e4m3fn)}
    t["weight_scale"] = scales(rng, *shape)
    if not symmetric:
        t["weight_zero_point"] = rng.integers(-128, 128, shape, np.int8)

    def weight(row, column):
        at = row // covers[0], column // covers[1]
        zero = 0 if symmetric else int(t["weight_zero_point"][at])
        return (float(t["weight"][row, column]) - zero) * float(t["weight_scale"][at])

    return t, each(n, k, weight)


CT = "compressed-tensors"
LAYERS = {
    "gptq": ("gptq", gptq, {}),
    "gptq in 8 bits": ("gptq", gptq, {"bits": 8}),
    "gptq by channel": ("gptq", gptq, {"k": 40, "group": 40}),
    "gptq in groups of 48": ("gptq", gptq, {"group": 48}),
    "gptq with act-order": ("gptq", gptq, {"act_order": True}),
    "gptq with act-order and a short group": ("gptq", gptq, {"act_order": True, "group": 64}),
    "gptq v2": ("gptq_v2", gptq, {"v2": True}),
    "gptq v2 in 8 bits": ("gptq_v2", gptq, {"v2": True, "bits": 8}),
    "awq": ("awq", awq, {}),
    "packed": (CT, pack_quantized, {}),
    "packed symmetric": (CT, pack_quantized, {"symmetric": True}),
    "packed in 8 bits": (CT, pack_quantized, {"bits": 8}),
    "packed by channel": (CT, pack_quantized, {"k": 43, "group": 43}),
    "packed with act-order": (CT, pack_quantized, {"act_order": True}),
    "int8": (CT, one_byte_each, {}),
    "int8 with zero points": (CT, one_byte_each, {"covers": (1, 16), "symmetric": False}),
    "int8 by tensor": (CT, one_byte_each, {"covers": (19, 64), "symmetric": False}),
    "fp8": (CT, one_byte_each, {"kind": "fp8"}),
    "fp8 by block": (CT, one_byte_each, {"kind": "fp8", "n": 130, "k": 160, "covers": (128, 128)}),
}


def layer(name):
    """Its format, its tensors and its weight."""
    format, make, options = LAYERS[name]
    return format, *make(**options)
