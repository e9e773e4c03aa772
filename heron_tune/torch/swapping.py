"""Replace a model's Linears with quantised ones. A call that raises InputError has changed nothing."""

import fnmatch
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import nn

from heron_tune.config.values import located
from heron_tune.quantization.checkpoints import format_named
from heron_tune.quantization.packed import case_of
from heron_tune.schedules.errors import InputError

from .quantized import HALF_TYPES, QuantizedLinear

OWN_FORMAT = "heron-tune"
_OWN_NAMES = "packing", "words", "scales", "order"
THREADS = 8  # NumPy releases the GIL, and a large model has hundreds of layers


def quantize(
    model: Any, weight_dtype: str = "int4", *, skip: str | Sequence[str] = (), **options: Any
) -> list[str]:
    """Round the weight of each `nn.Linear` in `model` to nearest, in place. Returns the layers' names.

    `skip` holds names or patterns, such as "lm_head" or "*.gate". Subclasses of Linear are left as they
    are, since they may compute something else. The options are those of `heron_tune.quantize`.
    """
    layers = {
        name: x for name, x in model.named_modules(remove_duplicate=False) if name and type(x) is nn.Linear
    }
    skipped: set[str] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (found := fnmatch.filter(layers, pattern)):
            raise InputError(f"skip has {pattern!r}, which matches no Linear of the model")
        skipped.update(found)
    if not (layers := {name: x for name, x in layers.items() if name not in skipped}):
        raise InputError(
            "the model holds no Linear to quantise; for a lone one, use QuantizedLinear.from_linear"
        )
    names = {layer: name for name, layer in layers.items()}  # a layer that occurs twice stays one layer

    def converted(layer: Any) -> QuantizedLinear:
        with located(f"layer {names[layer]}"):
            return QuantizedLinear.from_linear(_without_hooks(layer), weight_dtype, **options)

    with ThreadPoolExecutor(THREADS) as pool:
        new = dict(zip(names, pool.map(converted, names), strict=True))
    for name, layer in layers.items():
        model.set_submodule(name, new[layer])
    return list(layers)


def load_quantized(
    model: Any, checkpoint: Mapping[str, Any], format: str = OWN_FORMAT, *, group_size: int | None = None
) -> list[str]:
    """Load a whole checkpoint into `model`, replacing the Linears that it quantises. Returns their names.

    `checkpoint` maps names to tensors. `format` and `group_size` are as for `heron_tune.pack_weights`;
    "heron-tune" is the `state_dict` of a model that has QuantizedLinears. A new layer has the device of the
    Linear that it replaces, and its type if that is float16 or bfloat16.
    """
    known = None if format == OWN_FORMAT else format_named(format)
    mark, tensor_names = (
        (known.scales, (*known.names, "bias")) if known else ("packing", (*_OWN_NAMES, "bias"))
    )
    modules = dict(model.named_modules(remove_duplicate=False))
    if not (names := [x for x in modules if f"{x}.{mark}" in checkpoint]):
        raise InputError(
            f"the checkpoint has no {format} layer of this model: no key is a module's name and .{mark}"
        )

    def converted(name: str) -> QuantizedLinear:
        tensors = {x: checkpoint[key] for x in tensor_names if (key := f"{name}.{x}") in checkpoint}
        with located(f"layer {name}"):
            return _replacement(_without_hooks(modules[name]), tensors, format, group_size)

    with ThreadPoolExecutor(THREADS) as pool:
        new = dict(zip(names, pool.map(converted, names), strict=True))
    used = {f"{name}.{x}" for name in names for x in tensor_names}
    rest = {key: x for key, x in checkpoint.items() if key not in used}
    state = model.state_dict(keep_vars=True)
    _require_match(rest, {key: x for key, x in state.items() if key.rpartition(".")[0] not in new})
    for name, layer in new.items():
        model.set_submodule(name, layer)
    model.load_state_dict(rest, strict=False)
    return names


def quantized_workload(model: Any, rows: int | tuple[int, int] = (1, 512)) -> dict[str, Any]:
    """A config for `heron_tune.tune`, with the kernels that the model's QuantizedLinears run eagerly.

    `rows` is the number of tokens in a call, or its range.
    """
    cases, counts = {}, Counter[str]()
    for x in model.modules():
        if isinstance(x, QuantizedLinear):
            case = case_of(x.layout, str(x.scales.dtype).removeprefix("torch."), rows)
            words = [
                x.weight_dtype,
                f"{x.in_features}x{x.out_features}",
                f"g{x.group_size}",
                case["in_dtype"],
            ]
            if x.zero_points:
                words.append("zeros")
            if x.bias is not None:
                words.append("bias")
                case["epilogue"] = ["bias"]
            counts[name := "_".join(words)] += 1
            cases[name] = case | {"count": counts[name]}
    if not cases:
        raise InputError("the model holds no QuantizedLinear")
    return {"cache": "cold", "time_budget": 30 * len(cases), "max_trials": 4096, "cases": cases}


def _replacement(
    old: Any, tensors: Mapping[str, Any], format: str, group_size: int | None
) -> QuantizedLinear:
    if type(old) is not nn.Linear:
        raise InputError(f"only a Linear can be replaced, and this is a {type(old).__name__}")
    dtype = old.weight.dtype if old.weight.dtype in HALF_TYPES else None
    if format == OWN_FORMAT:
        (new := QuantizedLinear.for_state(tensors, dtype)).require_loadable(tensors)
        new.load_state_dict(tensors)
    else:
        new = QuantizedLinear.from_checkpoint(tensors, format, group_size=group_size, dtype=dtype)
    if (shape := (new.out_features, new.in_features)) != old.weight.shape:
        raise InputError(
            f"the checkpoint's weight is {list(shape)}, and the model's is {list(old.weight.shape)}"
        )
    if old.bias is not None and new.bias is None:
        raise InputError("the model has a bias, and the checkpoint has none")
    if old.bias is None and new.bias is not None and not new.bias.any():
        new.bias = None  # GPTQ's older exporters give every layer one
    new.to(new.words.device if old.weight.is_meta else old.weight.device).train(old.training)
    return new


def _require_match(given: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """As a strict `load_state_dict`, but beforehand. Checkpoints hold tied weights only once."""
    if strangers := [key for key in given if key not in wanted]:
        raise InputError(f"the model has no place for {_some(strangers)}")
    loaded = {id(wanted[key]) for key in given}
    if missing := [key for key, x in wanted.items() if id(x) not in loaded]:
        raise InputError(f"the checkpoint lacks {_some(missing)}")
    if unlike := [
        key for key, x in given.items() if getattr(x, "shape", None) != getattr(wanted[key], "shape", None)
    ]:
        raise InputError(f"the checkpoint and the model differ in the shape of {_some(unlike)}")
    if empty := [key for key in given if getattr(wanted[key], "is_meta", False)]:
        raise InputError(f"the meta device cannot hold {_some(empty)}")


def _without_hooks(layer: Any) -> Any:
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        raise InputError("it has hooks, which its replacement would lose; add them afterwards")
    return layer


def _some(keys: Sequence[str]) -> str:
    return keys[0] + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
