"""CUDA source to machine code, with no toolkit and no GPU."""

import functools
import importlib.metadata
from pathlib import Path

from cuda.bindings import nvrtc

# --minimal skips declarations that no kernel here uses. NVRTC's own cache would start the driver.
FLAGS = ("-std=c++17", "-default-device", "--minimal", "--no-cache", "--use_fast_math", "-w")


class CompileError(Exception):
    pass


@functools.cache
def include_folder() -> Path:
    """The headers in NVIDIA's pip packages."""
    package = importlib.metadata.distribution("nvidia-cuda-crt")
    return Path(str(package.locate_file("nvidia/cu13/include")))


@functools.cache
def version() -> str:
    _, major, minor = nvrtc.nvrtcVersion()
    return f"{major}.{minor}"


def compile_cubin(source: str, arch: str) -> bytes:
    flags = [f"-arch={arch}", f"-I{include_folder()}", f"-I{include_folder()}/cccl", *FLAGS]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, None, None)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompileError(log.decode(errors="replace").strip("\0\n") or status.name)
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
