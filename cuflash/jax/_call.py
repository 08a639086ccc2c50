"""One custom call as plain data: what JAX traces, and what XLA hands back to the handler."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from cuflash._attention.operations import BACKWARD, FORWARD, HVP, JVP, WEIGHTS
from cuflash._attention.problem import Problem, describe_all
from cuflash._attention.schema import Options
from cuflash._core.arrays import ArraySpec, DType
from cuflash._core.plan import DEFAULT_POLICY, Device, Plan, Policy
from cuflash._core.view import Pointer, View
from cuflash._matmul import problem as matmul
from cuflash._matmul.api import MATMUL
from cuflash._mods import MODS, ModSpec

_Specs: TypeAlias = Mapping[str, ArraySpec]

TARGET = "cuflash"
ATTRIBUTE = "specification"

VERSION = 1
"""Of the attribute's format. Exported programs hold it, so raise it when old text would be misread
or the saved state changes its meaning. A new operation, operand or defaulted option needs none.
They also hold their size of scratch, so a GPU's frugal plans must never come to need more."""


def _describe_attention(specs: _Specs, stored: Mapping[str, Any], mapped_axes: int) -> Problem:
    """Format 1 holds options by name, but a mod's fields in their order."""
    fields = ("expression", "scalars", "floats", "arrays", "twin")
    given = (name for name in MODS if stored.get(name))
    mods = {name: ModSpec(**dict(zip(fields, stored[name], strict=True))) for name in given}
    return describe_all(specs, Options(**{**stored, **mods}), mapped_axes)


def _describe_matmul(specs: _Specs, stored: Mapping[str, Any], _: int) -> matmul.Problem:
    return matmul.describe(specs["a"], specs["b"], matmul.Options(**stored))


OPERATIONS = {
    **{
        x.name: x._replace(describe=_describe_attention)
        for x in (FORWARD, BACKWARD, WEIGHTS, JVP, HVP)
    },
    MATMUL.name: MATMUL._replace(describe=_describe_matmul),
}


class CustomCall(NamedTuple):
    """An operation on XLA's buffers, which are row-major."""

    operation: str
    options: Mapping[str, Any]
    operands: _Specs  # a buffer named "x^T" holds the transpose of operand x
    results: tuple[str, ...]
    # How many leading axes `vmap` has added. An operand has size 1 on those it is not mapped over.
    mapped_axes: int
    scratch_bytes: int = 0  # the size of a last, unnamed result on a GPU

    def problem(self) -> Any:
        describe: Any = OPERATIONS[self.operation].describe
        specs = {name: ArraySpec(x.shape, dtype) for name, x, dtype in self.seen(self.operands)}
        return describe(specs, self.options, self.mapped_axes)

    def result_specs(self) -> dict[str, ArraySpec]:
        problem = self.problem()
        return {name: problem.spec(name) for name in self.results}

    def buffers(self) -> dict[str, ArraySpec]:
        """The operands, then the results, in XLA's order."""
        return {**self.operands, **self.result_specs()}

    def seen(self, buffers: _Specs) -> Iterator[tuple[str, View, DType]]:
        """Buffers as the operation sees them: an unmapped operand repeats, with stride 0."""
        leading = (spec.shape[: self.mapped_axes] for spec in self.operands.values())
        mapped = np.broadcast_shapes(*leading)
        for name, (shape, dtype) in buffers.items():
            view = View.contiguous(Pointer(name), shape, dtype.itemsize)
            view = view.broadcast((*mapped, *shape[self.mapped_axes :]))
            yield name.removesuffix("^T"), view.transposed() if "^T" in name else view, dtype

    def plan(self, device: Device, policy: Policy = DEFAULT_POLICY) -> Plan:
        views = {name: view for name, view, _ in self.seen(self.buffers())}
        return OPERATIONS[self.operation].plan(self.problem(), views, device, (), policy)

    def fitting_plan(self, device: Device) -> Plan:
        """One within `scratch_bytes`, which another cuflash or GPU may have chosen."""
        for policy in (DEFAULT_POLICY, Policy(upkeep=False), Policy(frugal=True)):
            plan = self.plan(device, policy)
            if plan.scratch_bytes <= self.scratch_bytes:
                return plan
        raise stale(f"it has {self.scratch_bytes} bytes of scratch and needs {plan.scratch_bytes}")

    def encode(self) -> str:
        arrays = {"operands": _to_json(self.operands), "results": _to_json(self.result_specs())}
        return json.dumps({"version": VERSION, **self._asdict(), **arrays})

    @classmethod
    def decode(cls, text: bytes) -> Self:
        fields = json.loads(text)
        if (version := fields.pop("version")) != VERSION:
            raise stale(f"it is in format {version}, and this cuflash reads format {VERSION}")
        operands, results = _from_json(fields["operands"]), _from_json(fields["results"])
        options = {name: _as_tuples(value) for name, value in fields["options"].items()}
        fields.update(options=options, operands=operands, results=tuple(results))
        call = cls(**fields)
        if call.result_specs() != results:
            raise stale(f"it has room for {results}, and this cuflash writes {call.result_specs()}")
        return call


def stale(reason: str) -> RuntimeError:
    return RuntimeError(
        f"the program was made for another cuflash or GPU: {reason}; trace or export it again here"
    )


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _to_json(specs: _Specs) -> list[Any]:
    return [(name, dtype.name, shape) for name, (shape, dtype) in specs.items()]


def _from_json(rows: list[Any]) -> dict[str, ArraySpec]:
    return {name: ArraySpec(tuple(shape), np.dtype(dtype)) for name, dtype, shape in rows}
