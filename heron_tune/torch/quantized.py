"""A Linear whose weight is quantised."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import nn

from heron_tune.quantization import PackedWeights, pack_weights, quantize
from heron_tune.quantization.packed import LAYOUT_VERSION, activation_type, as_array, layout_of, rounded
from heron_tune.quantization.pytorch import as_tensor, dequantize
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.ops.quantization import PackedLayout

HALF_TYPES = torch.float16, torch.bfloat16
_WEIGHT_DTYPES = ("int4", "int8", "fp8")  # a saved layer has the place of its own in this list


class QuantizedLinear(nn.Module):  # type: ignore[misc]
    """As `torch.nn.Linear`, with int4, int8 or fp8 weights and float16 or bfloat16 activations.

    The `from_` methods make one from a checkpoint's tensors or from a Linear. The constructor makes one
    whose weights are zero, for `load_state_dict` to fill.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        weight_dtype: str = "int4",
        group_size: int = 128,
        zero_points: bool = False,
        act_order: bool = False,
        device: Any = None,
        dtype: Any = torch.float16,
    ) -> None:
        super().__init__()
        layout = layout_of(weight_dtype, group_size, zero_points, in_features, out_features)
        self.weight_dtype, self.group_size, self.zero_points, self.in_features, self.out_features = (
            dataclasses.astuple(layout)
        )
        (words, scales), dtype = layout.shapes, getattr(torch, activation_type(dtype).name)
        self.register_buffer("words", torch.zeros(words, dtype=torch.int32, device=device))
        self.register_buffer("scales", torch.zeros(scales, dtype=dtype, device=device))
        self.register_buffer("order", torch.arange(in_features, device=device) if act_order else None)
        zeros = self.scales.new_zeros(out_features)
        self.register_parameter("bias", nn.Parameter(zeros, requires_grad=False) if bias else None)

    @classmethod
    def from_packed(cls, weights: PackedWeights, bias: Any = None, device: Any = None) -> Self:
        """From the result of `heron_tune.pack_weights` or `heron_tune.quantize`."""
        scales = as_tensor(weights.scales)
        layer = cls._of(weights.layout, bias is not None, weights.order is not None, device, scales.dtype)
        layer.words.copy_(as_tensor(weights.words))
        layer.scales.copy_(scales)
        if weights.order is not None:
            layer.order.copy_(as_tensor(weights.order))
        if bias is not None:
            if (values := as_array(bias, "the bias")).shape != layer.bias.shape:
                raise InputError(f"the bias must be [{layer.out_features}], and is {list(values.shape)}")
            layer.bias.copy_(as_tensor(values.copy()))
        return layer

    @classmethod
    def from_checkpoint(
        cls, tensors: Mapping[str, Any], format: str, *, group_size: int | None = None, dtype: Any = None
    ) -> Self:
        """As `heron_tune.pack_weights`, with the `bias` if there is one. It is on the tensors' device."""
        weights = pack_weights(tensors, format, group_size=group_size, dtype=dtype)
        largest = max((x for x in tensors.values() if torch.is_tensor(x)), key=torch.numel, default=None)
        return cls.from_packed(weights, tensors.get("bias"), None if largest is None else largest.device)

    @classmethod
    def from_gptq(
        cls,
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        bias: Any = None,
        *,
        v2: bool = False,
        **options: Any,
    ) -> Self:
        """`v2` is for a checkpoint whose format is gptq_v2. The options are those of `from_checkpoint`."""
        tensors = {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": g_idx, "bias": bias}
        return cls.from_checkpoint(tensors, "gptq_v2" if v2 else "gptq", **options)

    @classmethod
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any, bias: Any = None, **options: Any) -> Self:
        """The options are those of `from_checkpoint`."""
        tensors = {"qweight": qweight, "qzeros": qzeros, "scales": scales, "bias": bias}
        return cls.from_checkpoint(tensors, "awq", **options)

    @classmethod
    def from_compressed_tensors(
        cls, *, group_size: int | None = None, dtype: Any = None, **tensors: Any
    ) -> Self:
        """The tensors go by their names, such as `weight_packed`, `weight_scale` and `weight_shape`."""
        return cls.from_checkpoint(tensors, "compressed-tensors", group_size=group_size, dtype=dtype)

    @classmethod
    def from_linear(cls, linear: Any, weight_dtype: str = "int4", **options: Any) -> Self:
        """By rounding to nearest. The options are those of `heron_tune.quantize`."""
        weights = quantize(linear.weight, weight_dtype, **options)
        layer = cls.from_packed(weights, linear.bias, linear.weight.device)
        layer.train(linear.training)
        return layer

    @classmethod
    def for_state(cls, state: Mapping[str, Any], dtype: Any = None) -> Self:
        """An empty layer that can load this `state_dict`."""
        layout = _saved_layout(state.get("packing"))
        if "scales" not in state:
            raise InputError("the layer has no tensor named scales")
        return cls._of(layout, "bias" in state, "order" in state, None, dtype or state["scales"].dtype)

    @classmethod
    def _of(cls, layout: PackedLayout, bias: bool, act_order: bool, device: Any, dtype: Any) -> Self:
        options = {name: getattr(layout, name) for name in ("weight_dtype", "group_size", "zero_points")}
        return cls(layout.k, layout.n, bias, **options, act_order=act_order, device=device, dtype=dtype)

    @property
    def layout(self) -> PackedLayout:
        return PackedLayout(
            self.weight_dtype, self.group_size, self.zero_points, self.in_features, self.out_features
        )

    @property
    def weight(self) -> Any:
        """A dequantised copy, for modules that read their Linear's weight instead of calling it."""
        weight = dequantize(self.layout, self.words, self.scales)
        return weight if self.order is None else weight[:, self.order.argsort()]

    def forward(self, input: Any) -> Any:
        """A float32 input is rounded to the layer's type, and gives a float32 output."""
        if input.shape[-1:] != (self.in_features,):
            raise InputError(f"the input must be [..., {self.in_features}], and is {list(input.shape)}")
        x = input.to(self.scales.dtype) if input.dtype == torch.float32 else input
        x = x if self.order is None else x.index_select(-1, self.order)
        packing = self.out_features, self.weight_dtype, self.group_size, self.zero_points
        output = torch.ops.heron_tune.quantized_linear(x, self.words, self.scales, self.bias, *packing)
        return output.float() if input.dtype == torch.float32 else output

    def extra_repr(self) -> str:
        names = "in_features", "out_features", "weight_dtype", "group_size", "zero_points"
        present = [f"act_order={self.order is not None}", f"bias={self.bias is not None}"]
        return ", ".join([*(f"{name}={getattr(self, name)}" for name in names), *present])

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        """Casts reach only the scales and the bias, and only if they are to a type that the kernels take."""
        dtype = fn(self.scales.new_empty(0)).dtype
        if dtype not in HALF_TYPES:
            dtype = self.scales.dtype
        _require_range(self.scales, dtype)

        def converted(tensor: Any) -> Any:
            moved, wanted = fn(tensor), dtype if tensor.is_floating_point() else tensor.dtype
            return moved if moved.dtype == wanted else tensor.to(moved.device, wanted)

        return super()._apply(converted, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """The layout is saved as a tensor, since safetensors holds nothing else."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight_dtype, *sizes = dataclasses.astuple(self.layout)
        record = [LAYOUT_VERSION, _WEIGHT_DTYPES.index(weight_dtype), *map(int, sizes)]
        destination[f"{prefix}packing"] = torch.tensor(record, device="cpu")

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Even a load that is not strict takes all of the packed weight or none of it."""
        own = {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}
        if own.keys() & {"packing", "words", "scales", "order"}:
            try:
                self.require_loadable(own)
            except InputError as error:
                errors.append(f"{prefix.removesuffix('.') or type(self).__name__}: {error}")
                return
        else:
            missing.append(f"{prefix}packing")
        rest = {name: x for name, x in state.items() if name != f"{prefix}packing"}
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)

    def require_loadable(self, state: Mapping[str, Any]) -> None:
        """Raises InputError unless `state` holds a whole packed weight, in this layer's layout."""
        if (saved := _saved_layout(state.get("packing"))) != self.layout:
            raise InputError(f"the saved weights are in {saved}, and this layer has {self.layout}")
        if ("order" in state) != (self.order is not None):
            raise InputError(f"the saved weights need a layer with act_order={'order' in state}")
        for name, own in self.named_buffers():
            types = HALF_TYPES if own.is_floating_point() else (own.dtype,)
            if name not in state or state[name].dtype not in types or state[name].shape != own.shape:
                raise InputError(
                    f"the saved {name} must be {own.dtype} {list(own.shape)}, and must not be cast"
                )
        _require_range(state["scales"], self.scales.dtype)


def _saved_layout(record: Any) -> PackedLayout:
    if not torch.is_tensor(record) or record.dtype != torch.int64 or record.dim() != 1 or not len(record):
        raise InputError("the saved weights lack `packing`, the int64 tensor that says how they are packed")
    version, *rest = record.tolist()
    if version != LAYOUT_VERSION:
        raise InputError(
            f"the weights were packed in layout {version}, and this release reads layout {LAYOUT_VERSION}; "
            "pack them again from their checkpoint"
        )
    if len(rest) != 5 or rest[0] not in range(len(_WEIGHT_DTYPES)):
        raise InputError(f"the saved `packing` is damaged: {record.tolist()!s:.80}")
    return layout_of(_WEIGHT_DTYPES[rest[0]], *rest[1:])


def _require_range(scales: Any, dtype: Any) -> None:
    """bfloat16 holds scales that float16 would turn into zero or infinity."""
    if (scales.dtype, dtype) == (torch.bfloat16, torch.float16) and not scales.is_meta:
        without_zero_points = scales.unflatten(-1, (8, -1))[..., :2]
        rounded(as_array(without_zero_points, "the scales"), activation_type(dtype))
