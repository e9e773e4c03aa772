"""The five phases of a kernel's life, and the factors that the knobs give each of them."""

from dataclasses import dataclass

import numpy as np

from ..geometry import Column, Geometry, Load
from ..hardware import REGISTER_FILE, RESERVED_SHARED, SCHEDULERS, WARP, Hardware
from ..plan import Plan

WIDEST_ACCESS = 16  # bytes


@dataclass(frozen=True)
class LoadPhase:
    p_load: Column
    sweeps: Column
    thread_util: Column
    p_banks: Column  # 1, unless the eight rows that are read together share banks


@dataclass(frozen=True)
class Phases:
    load_a: LoadPhase
    load_b: LoadPhase
    blocks_per_sm: Column
    p_occupancy: Column
    p_align: Column  # the share of the padded product that is real work
    p_waves: Column  # the share of SMs that have work, over all waves
    p_staging: Column  # fragments to shared memory
    p_store: Column

    def named(self) -> dict[str, Column]:
        factors: dict[str, Column] = {}
        for name, value in vars(self).items():
            parts = vars(value) if isinstance(value, LoadPhase) else {"": value}
            factors |= {f"{name}.{part}".rstrip("."): column for part, column in parts.items()}
        return factors


def five_phases(plan: Plan, g: Geometry[Column]) -> Phases:
    hardware, problem = plan.task.hardware, plan.task.problem
    warps = g.threads / WARP
    blocks_per_sm = np.maximum(np.minimum.reduce(list(resident_blocks(hardware, g).values())), 1)

    padded = g.tiles * g.tile[0] * g.tile[1] * g.tile[2] * g.k_steps * g.split
    shares = g.tiles * g.split / hardware.sms
    load_a, load_b = (_load_phase(load, g.threads, problem.in_dtype.size) for load in g.loads)
    return Phases(
        load_a=load_a,
        load_b=load_b,
        blocks_per_sm=blocks_per_sm,
        p_occupancy=blocks_per_sm * warps / hardware.warps_per_sm,
        p_align=plan.task.flops / 2 / padded / (plan.product.terms if plan.product else 1),
        p_waves=np.where(g.stream_k, 1, shares / np.ceil(shares)),
        # Four rows of 32 bytes are written together.
        p_staging=np.where(g.store.pitch_bytes, _bank_share(g.store.pitch_bytes, 32), 1),
        p_store=np.minimum(g.store.vector * problem.out_dtype.size / WIDEST_ACCESS, 1),
    )


def resident_blocks(hardware: Hardware, g: Geometry[Column]) -> dict[str, Column]:
    """How many blocks each of an SM's resources has room for, by the rules of cuda_occupancy.h."""
    reserved, granule = (RESERVED_SHARED, 128) if hardware.capability >= 80 else (0, 256)
    shared = np.ceil((g.shared_bytes + reserved) / granule) * granule
    # A warp's registers all come from its own scheduler's quarter of the file.
    warps = REGISTER_FILE // SCHEDULERS // (np.ceil(g.registers / 8) * 8 * WARP) * SCHEDULERS
    return {
        "shared memory": hardware.shared_per_sm // np.maximum(shared, 1),
        "registers": warps * WARP // g.threads,
        "warps": hardware.warps_per_sm * WARP // g.threads,
        "the hardware's cap": np.full_like(g.threads, hardware.blocks_per_sm),
    }


def _load_phase(load: Load[Column], threads: Column, element_bytes: int) -> LoadPhase:
    return LoadPhase(
        p_load=np.minimum(load.vector * element_bytes / WIDEST_ACCESS, 1),
        sweeps=np.ceil(load.elements / (threads * load.vector)),
        thread_util=np.minimum(load.elements / load.vector, threads) / threads,
        p_banks=np.where(load.swizzled, 1, _bank_share(load.pitch_bytes, WIDEST_ACCESS)),
    )


def _bank_share(pitch_bytes: Column, width: int) -> Column:
    """1 / the ways in which `width` bytes from each of successive rows collide in 128 bytes of banks."""
    spacing = np.gcd(pitch_bytes.astype(np.int64), 128)
    return np.where(spacing < width, 0.5, width / spacing)
