"""NumPy arrays that claim to be on a GPU."""

import numpy as np

import heron_tune


class Tensor:
    def __init__(self, array, gpu=0):
        self.array, self.gpu = array, gpu

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def zeros(*shape, dtype=np.float16, skip=0):
    flat = np.zeros(np.prod(shape) + 64, dtype)
    start = -flat.ctypes.data % 64 // flat.itemsize + skip
    return flat[start : start + np.prod(shape)].reshape(shape)


def view(shape, strides):
    return np.lib.stride_tricks.as_strided(zeros(8192), shape, [2 * x for x in strides])


def report(calls):
    """Print what comes of each call."""
    for name, call in calls.items():
        try:
            print(f"{name}: {call()}", flush=True)
        except heron_tune.InputError as error:
            print(f"{name}: {error}", flush=True)
