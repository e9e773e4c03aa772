"""Limits and rates of GPUs and x86 CPUs. A real device's are read from it, and presets stand in for one."""

import re
from dataclasses import dataclass, field

from .errors import unknown

WARP = 32
KIB = 1024
MIB = KIB * KIB
MAX_THREADS = 1024  # in a block
MAX_REGISTERS = 255  # for a thread
REGISTER_FILE = 65536  # 32-bit registers in an SM
RESERVED_SHARED = 1024  # bytes that the driver keeps for each block, from sm_80 on
SCHEDULERS = 4  # in an SM, each with one tensor core
LARGEST_INDEX = 2**31 - 1  # kernels count in int32
LINE, SECTOR = 128, 32  # bytes, in the caches
CPU_BYTES_PER_CLOCK = 16  # from memory to one core; assumed, as the system does not say


@dataclass(frozen=True)
class Hardware:
    name: str
    capability: int  # 86 for sm_86
    sms: int
    shared_per_block: int  # bytes, after opting in to more than 48 KiB
    shared_per_sm: int
    warps_per_sm: int
    blocks_per_sm: int
    l2_bytes: int
    clock_mhz: int  # boost
    bandwidth_gbs: int  # of device memory

    @property
    def model(self) -> tuple[str, int, int]:
        """Equal for GPUs whose timings can be compared."""
        return self.name, self.capability, self.sms

    @property
    def arch(self) -> str:
        """The compiler's target. Hopper's own instructions need the suffix."""
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def cache_bytes(self) -> int:
        """What stays on the chip from one call to the next."""
        return self.l2_bytes

    @property
    def clustered_sms(self) -> int:
        """That clusters of over two blocks can fill, as each lies within one GPC. Cards differ a little."""
        return self.sms * 10 // 11

    @property
    def peak_needs_later_mma(self) -> bool:
        """Whether only wgmma or tcgen05 reaches its peak. sm_120 has neither."""
        return 90 <= self.capability < 120

    def flops_per_sm_clock(self, integer: bool = False, fp16_sums: bool = False) -> int:
        """Dense tensor-core operations, for operands of two bytes."""
        if cut_down := re.search(r"\b(L40|L20|L2|H20)\b", self.name):  # at a part of their chips' rate
            return 1024 if cut_down[1] == "H20" else 512
        if self.capability in (90, 100, 103):
            return 4096 if self.capability == 90 else 8192
        if self.capability == 80:
            return 2048
        # GeForce cards run fp32 sums at half the rate of their data-centre twins, but not int32 or fp16 sums.
        return 512 if "geforce" in self.name.lower() and not (integer or fp16_sums) else 1024

    def peak_flops(self, element_bytes: int, integer: bool = False, fp16_sums: bool = False) -> float:
        """Tensor-core operations a second at the boost clock; narrower types run faster."""
        return (
            self.sms * self.clock_mhz * 1e6 * self.flops_per_sm_clock(integer, fp16_sums) * 2 / element_bytes
        )


PRESETS = {
    "t4": Hardware("Tesla T4", 75, 40, 64 * KIB, 64 * KIB, 32, 16, 4 * MIB, 1590, 320),
    "a100": Hardware("NVIDIA A100-SXM4-80GB", 80, 108, 163 * KIB, 164 * KIB, 64, 32, 40 * MIB, 1410, 2039),
    "rtx3080": Hardware("NVIDIA GeForce RTX 3080", 86, 68, 99 * KIB, 100 * KIB, 48, 16, 5 * MIB, 1710, 760),
    "rtx4090": Hardware(
        "NVIDIA GeForce RTX 4090", 89, 128, 99 * KIB, 100 * KIB, 48, 24, 72 * MIB, 2520, 1008
    ),
    "h100": Hardware("NVIDIA H100 80GB HBM3", 90, 132, 227 * KIB, 228 * KIB, 64, 32, 50 * MIB, 1980, 3352),
    "h200": Hardware("NVIDIA H200", 90, 132, 227 * KIB, 228 * KIB, 64, 32, 60 * MIB, 1980, 4814),
}


def preset(name: str) -> Hardware:
    """Look a GPU up by a name such as "rtx3080" or "GeForce RTX 3080"."""
    key = re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())
    if key not in PRESETS:
        raise unknown("GPU", name, PRESETS)
    return PRESETS[key]


@dataclass(frozen=True)
class Isa:
    """Each 32-bit lane of a vector gains the dot product of `group` elements of each operand."""

    name: str
    lanes: int
    registers: int
    intrinsic: str
    level: str  # LLVM's name for the instructions that may be used beside it
    extension: str = ""  # LLVM's name for VNNI at this width
    flags: tuple[str, ...] = ()  # that /proc/cpuinfo must list

    @property
    def has_vnni(self) -> bool:
        return bool(self.extension)

    @property
    def operand_bytes(self) -> int:
        """Without VNNI, bytes are widened first: pmaddubsw takes them as they are, but saturates."""
        return 1 if self.has_vnni else 2

    @property
    def group(self) -> int:
        return 4 // self.operand_bytes


_V3 = ("avx2", "bmi1", "bmi2", "fma", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# The fastest first
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512_vnni", 16, 32, "avx512.vpdpbusd.512", "x86-64-v4", "avx512vnni", (*_V4, "avx512_vnni")),
        Isa("avx_vnni", 8, 16, "avx512.vpdpbusd.256", "x86-64-v3", "avxvnni", (*_V3, "avx_vnni")),
        Isa("avx2", 8, 16, "avx2.pmadd.wd", "x86-64-v3", flags=_V3),
        Isa("sse2", 4, 16, "sse2.pmadd.wd", "x86-64"),
    )
}


@dataclass(frozen=True, kw_only=True)
class Cpu(Hardware):
    """A processor, with the instructions and threads that a kernel uses. It stands where a GPU does."""

    processor: str
    isa_name: str
    threads: int
    l1_bytes: int  # this and `l2_bytes` are one core's
    l3_bytes: int

    name: str = field(init=False)
    bandwidth_gbs: int = field(init=False)
    # A GPU's limits, of which a CPU has none
    capability: int = field(init=False, default=0)
    sms: int = field(init=False, default=0)
    shared_per_block: int = field(init=False, default=0)
    shared_per_sm: int = field(init=False, default=0)
    warps_per_sm: int = field(init=False, default=0)
    blocks_per_sm: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        # Timings are matched by name, so it holds everything that they depend on.
        threads = f"{self.threads} threads" if self.threads > 1 else "1 thread"
        object.__setattr__(self, "name", f"{self.processor} ({self.isa_name}, {threads})")
        object.__setattr__(self, "bandwidth_gbs", self.threads * self.clock_mhz * CPU_BYTES_PER_CLOCK // 1000)

    @property
    def isa(self) -> Isa:
        return ISAS[self.isa_name]

    @property
    def arch(self) -> str:
        return self.isa_name

    @property
    def cache_bytes(self) -> int:
        return self.l3_bytes + self.threads * self.l2_bytes

    def peak_flops(self, element_bytes: int, integer: bool = False, fp16_sums: bool = False) -> float:
        """If each thread has a core that starts two multiplies a clock."""
        return self.threads * self.clock_mhz * 1e6 * 2 * (2 * self.isa.lanes * self.isa.group)
