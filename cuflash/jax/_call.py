"""One custom call as plain data: what JAX traces, and what XLA hands back to the handler."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from cuflash._attention.operations import BACKWARD, FORWARD
from cuflash._attention.problem import Problem, describe_all
from cuflash._attention.schema import Options
from cuflash._core.arrays import ArraySpec, Shape
from cuflash._core.plan import DEFAULT_POLICY, Device, Plan, Policy
from cuflash._core.view import Pointer, View
from cuflash._mods import MODS, ModSpec

TARGET = "cuflash"
ATTRIBUTE = "specification"

VERSION = 1
"""Of the attribute's format. Exported programs hold it, so raise it when old text would be misread
or the saved state changes its meaning. A new operation, operand or defaulted option needs none.
They also hold their size of scratch, so a GPU's frugal plans must never come to need more."""


def _describe_attention(
    operands: Mapping[str, ArraySpec], stored: Mapping[str, Any], mapped_axes: int
) -> Problem:
    mods = {name: _mod_spec(*stored[name]) for name in MODS if stored.get(name)}
    return describe_all(operands, Options(**{**stored, **mods}), mapped_axes)


def _mod_spec(expression: str, scalars: Any, floats: Any, arrays: Any, twin: Any) -> ModSpec:
    """Format 1 holds options by name, but a mod's fields in this order."""
    return ModSpec(expression=expression, scalars=scalars, floats=floats, arrays=arrays, twin=twin)


OPERATIONS = {each.name: each for each in (FORWARD, BACKWARD)}
DESCRIBERS: dict[str, Callable[..., Any]] = dict.fromkeys(OPERATIONS, _describe_attention)
"""Each makes an operation's problem from its operands, its stored options and the mapped axes."""


class CustomCall(NamedTuple):
    """An operation on XLA's buffers, which are row-major."""

    operation: str
    options: Mapping[str, Any]
    operands: Mapping[str, ArraySpec]
    results: tuple[str, ...]
    # How many leading axes `vmap` has added. An operand has size 1 on those it is not mapped over.
    mapped_axes: int
    scratch_bytes: int = 0  # the size of a last, unnamed result on a GPU

    def problem(self) -> Any:
        operands = {
            name: ArraySpec(self._broadcast(spec.shape), spec.dtype)
            for name, spec in self.operands.items()
        }
        return DESCRIBERS[self.operation](operands, self.options, self.mapped_axes)

    def result_specs(self) -> dict[str, ArraySpec]:
        problem = self.problem()
        return {name: problem.spec(name) for name in self.results}

    def buffers(self) -> dict[str, ArraySpec]:
        """The operands, then the results, in XLA's order."""
        return {**self.operands, **self.result_specs()}

    def views(self) -> dict[str, View]:
        """The buffers as the operation sees them: an unmapped operand repeats, with stride 0."""
        return {
            name: View.contiguous(Pointer(name), shape, dtype.itemsize).broadcast(
                self._broadcast(shape)
            )
            for name, (shape, dtype) in self.buffers().items()
        }

    def plan(self, device: Device, policy: Policy = DEFAULT_POLICY) -> Plan:
        return OPERATIONS[self.operation].plan(self.problem(), self.views(), device, (), policy)

    def fitting_plan(self, device: Device) -> Plan:
        """One within `scratch_bytes`, which another cuflash or GPU may have chosen."""
        for frugal in (False, True):
            plan = self.plan(device, Policy(frugal))
            if plan.scratch_bytes <= self.scratch_bytes:
                return plan
        raise stale(f"it has {self.scratch_bytes} bytes of scratch and needs {plan.scratch_bytes}")

    def _broadcast(self, shape: Shape) -> Shape:
        leading = (spec.shape[: self.mapped_axes] for spec in self.operands.values())
        return (*np.broadcast_shapes(*leading), *shape[self.mapped_axes :])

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


def _to_json(specs: Mapping[str, ArraySpec]) -> list[Any]:
    return [(name, dtype.name, shape) for name, (shape, dtype) in specs.items()]


def _from_json(rows: list[Any]) -> dict[str, ArraySpec]:
    return {name: ArraySpec(tuple(shape), np.dtype(dtype)) for name, dtype, shape in rows}
