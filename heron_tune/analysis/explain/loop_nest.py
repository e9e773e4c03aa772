"""A kernel's loops, read from the IR that is compiled, with each stage's work in its place."""

import dataclasses
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

import tvm
from tvm import tirx

from heron_tune.schedules import ir
from heron_tune.schedules.aliases import IRExpr, IRNode, Stmt
from heron_tune.schedules.families import family_named
from heron_tune.schedules.glossary import WAVE, look_up
from heron_tune.schedules.kernel import CPU_PREPARE, CPU_RUN, PACK, PREPARE
from heron_tune.schedules.lowering.program import Program
from heron_tune.schedules.plan import Plan

_ONCE = "once, before any call is timed"
_CPU_FUNCTIONS = {CPU_PREPARE: _ONCE, CPU_RUN: "each call"}
_CPU_LOOPS = {tirx.ForKind.PARALLEL: "parallel ", tirx.ForKind.UNROLLED: "unrolled ", tirx.ForKind.SERIAL: ""}


@dataclass(frozen=True)
class Line:
    text: str
    stage: str = ""
    depth: int = 0
    times: int = 1

    def __str__(self) -> str:
        times = f"  x {self.times}" if self.times > 1 else ""
        return "  " * self.depth + self.text + times


def gpu_loop_nest(plan: Plan, program: Program) -> list[Line]:
    lines = []
    for name in (launch.function for launch in program.all_launches):
        reader = _GpuReader(plan, packs=name.startswith(PACK))
        when = f" ({_ONCE})" if name.startswith(PREPARE) else ""
        lines += _under(f"kernel {name}{when}:", reader.read(program.module[name].body))
    return lines


def cpu_loop_nest(plan: Plan, program: Program) -> list[Line]:
    lines = []
    for name, when in _CPU_FUNCTIONS.items():
        lines += _under(f"function {name} ({when}):", _CpuReader(plan).read(program.module[name].body))
    return lines


def _under(heading: str, body: list[Line]) -> list[Line]:
    return [Line(heading), *(dataclasses.replace(x, depth=x.depth + 1) for x in body)] if body else []


def _as_text(expr: IRExpr) -> str:
    return str(expr).splitlines()[-1].replace("T.", "")


def _names_in(node: IRNode) -> list[str]:
    return [variable.name for variable in ir.find(node, tirx.Var)]


class _Reader(ABC):
    """Describes statements with the family's glossary, and omits those that it does not list."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._glossary = plan, family_named(plan.family).glossary

    def read(self, node: Stmt) -> list[Line]:
        if isinstance(node, tirx.SeqStmt):
            return self._sequence(node)
        if isinstance(node, tirx.AttrStmt):
            body, is_bound = self.read(node.body), node.attr_key == "thread_extent" and int(node.value) > 1
            return _under(f"for {node.node.thread_tag} in {int(node.value)}:", body) if is_bound else body
        if isinstance(node, tirx.For):
            return self._loop(node)
        if isinstance(node, tirx.IfThenElse):
            return self._branch(node)
        if isinstance(node, tirx.BufferStore):
            return self._statement(node.buffer.name, node.value)
        if isinstance(node, tirx.Evaluate) and isinstance(call := node.value, tvm.ir.Call):
            is_helper = ir.is_call(call, "tirx.call_extern")
            return self._statement(call.args[0].value if is_helper else call.op.name.rpartition(".")[2], call)
        return []

    @abstractmethod
    def _loop(self, loop: Stmt) -> list[Line]: ...

    def _sequence(self, node: Stmt) -> list[Line]:
        return [line for part in node.seq for line in self.read(part)]

    def _branch(self, node: Stmt) -> list[Line]:
        body = self.read(node.then_case)
        if node.else_case is None:  # a guard, which changes who does the work but not its place
            return body
        return _under(f"if {_as_text(node.condition)}:", body) + _under("else:", self.read(node.else_case))

    def _statement(self, target: str, operands: IRExpr) -> list[Line]:
        name, *parameters = re.split(r"[<,>]", target)
        if not (found := look_up(self._glossary, self._plan, name, _names_in(operands))):
            return []
        text, stage = found[0].format(*parameters), found[1]
        if not stage:
            wait = text.removesuffix(" but the last 0 groups").replace("last 1 groups", "last group")
            return [Line(f"({wait})")]
        return [Line(text, stage)]


class _GpuReader(_Reader):
    """Much of a GPU kernel is unrolled, so repeats of one line are counted rather than listed."""

    def __init__(self, plan: Plan, packs: bool) -> None:
        super().__init__(plan)
        self._packed = [x.name for x in plan.product.operands] if packs and plan.product else []

    def _sequence(self, node: Stmt) -> list[Line]:
        lines: list[Line] = []
        for part in map(self.read, node.seq):
            if len(part) == 1 and lines and dataclasses.replace(lines[-1], times=part[0].times) == part[0]:
                lines[-1] = dataclasses.replace(part[0], times=part[0].times + lines[-1].times)
            else:
                lines += part
        return lines

    def _branch(self, node: Stmt) -> list[Line]:
        lines = super()._branch(node)
        if _names_in(node.condition) == [WAVE]:
            return _under(f"if {_as_text(node.condition)}:", lines)
        if copies := [x for x in self._packed if f"{x}_packed" in _names_in(node)]:
            return [dataclasses.replace(x, stage=x.stage and f"{copies[0]}.packed") for x in lines]
        return lines

    def _loop(self, loop: Stmt) -> list[Line]:
        body, is_fixed = self.read(loop.body), isinstance(loop.extent, tirx.IntImm)
        if is_fixed and len(body) == 1:
            return [dataclasses.replace(body[0], times=body[0].times * int(loop.extent))]
        if is_fixed and int(loop.extent) == 1:
            return body
        name, extent = re.sub(r"^ax\d.*", "part", loop.loop_var.name), _as_text(loop.extent)
        unrolled = ", unrolled" if loop.kind == tirx.ForKind.UNROLLED else ""
        return _under(f"for {name} in {extent if len(extent) < 30 else 'a varying count'}{unrolled}:", body)


class _CpuReader(_Reader):
    def _loop(self, loop: Stmt) -> list[Line]:
        body = self.read(loop.body)
        if loop.kind == tirx.ForKind.VECTORIZED:
            return [dataclasses.replace(x, text=f"{x.text}, {loop.extent} at a time") for x in body]
        extent = f"range({loop.extent})" if isinstance(loop.extent, tirx.IntImm) else "its share"
        return _under(f"{_CPU_LOOPS[loop.kind]}for {loop.loop_var.name} in {extent}:", body)
