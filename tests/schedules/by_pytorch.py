"""What PyTorch makes of each case in a file. A script, as the tests' own process keeps PyTorch out."""

import pickle
import sys
from pathlib import Path

import torch
from torch.nn import functional


def convolution(function):
    def convolve(args, A, B, groups=1):
        stride, padding, dilation = args[-3:]
        return function(A, B, stride=stride, padding=padding, dilation=dilation, groups=groups)

    return convolve


def channels_last(args, A, B, groups=1):
    images, weights = A.permute(0, 3, 1, 2), B.permute(3, 2, 0, 1)
    return convolution(functional.conv2d)(args, images, weights, groups).movedim(1, -1)


def transposed(function):
    def convolve(args, A, B, groups=1):
        options = dict(zip(("stride", "padding", "dilation", "output_padding"), args[-4:], strict=True))
        return function(A, B, groups=groups, **options)

    return convolve


def by_experts(_, A, B, offsets):
    rows = A.tensor_split(offsets[:-1].tolist())
    return torch.cat([functional.linear(x, weights) for x, weights in zip(rows, B, strict=True)])


OPERATORS = {
    "gemm": lambda _, A, B: functional.linear(A, B),
    "dual_gemm": lambda _, A, B1, B2: functional.silu(functional.linear(A, B1)) * functional.linear(A, B2),
    "grouped_gemm": by_experts,
    "bmm": lambda _, A, B: torch.bmm(A, B.mT),
    "gemv": lambda _, A, B: torch.mv(A, B),
    "scan": lambda args, A: A @ torch.ones(args[2], args[1], dtype=A.dtype).triu(1),
    "mean": lambda _, A: A.mean((0, 2, 3)),
    "var": lambda _, A: A.var((0, 2, 3)),
    "c1d": convolution(functional.conv1d),
    "c2d": convolution(functional.conv2d),
    "c3d": convolution(functional.conv3d),
    "c2d_nhwc": channels_last,
    "c2d_ohwi": lambda args, A, B, groups=1: channels_last(args, A, B.movedim(0, -1), groups),
    "dil": channels_last,
    "t1d": transposed(functional.conv_transpose1d),
    "t2d": transposed(functional.conv_transpose2d),
    "t3d": transposed(functional.conv_transpose3d),
    "dep": lambda args, A, B: convolution(functional.conv2d)(args, A, B, args[3]),
    "dep_nhwc": lambda args, A, B: channels_last(args, A, B, args[3]),
    "attention": lambda _, Q, K, V: functional.scaled_dot_product_attention(
        Q, K, V, is_causal=True, enable_gqa=True
    ),
}
CHANNELS_FIRST = ("c1d", "c2d", "c3d", "t1d", "t2d", "t3d", "dep")
ACTIVATIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


def output_of(op, args, groups, epsilon, epilogue, arrays):
    tensors = {name: torch.from_numpy(x) for name, x in arrays.items()}
    if epsilon:  # of a folded norm
        tensors["A"] = functional.rms_norm(tensors["A"], args[1:2], eps=epsilon)
    options = {"groups": groups} if groups > 1 else {}
    output = OPERATORS[op](args, *(x for name, x in tensors.items() if name not in epilogue), **options)
    for step in epilogue:
        if step in ACTIVATIONS:
            output = ACTIVATIONS[step](output)
        elif step == "gate":
            output = output * tensors[step]
        elif step == "bias" and op in CHANNELS_FIRST:
            output = output + tensors[step].reshape(-1, *[1] * (output.ndim - 2))
        else:
            output = output + tensors[step]
    return output.numpy()


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_bytes(pickle.dumps([output_of(*case) for case in pickle.loads(path.read_bytes())]))
