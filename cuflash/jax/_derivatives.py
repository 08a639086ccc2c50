"""The derivatives of attention's operations, each of which is another of them.

Beside the inputs, an operation takes some *directions* and perhaps a cotangent, and is linear in
each of those:

    directions    without a cotangent    with one
    0             forward                backward
    1             jvp                    hvp
    2             jvp

So moving the inputs adds a direction, and transposing trades the linear argument for a cotangent
of the results. The forward pass's saved state rides along, for when that ends at the backward pass.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp

from cuflash._attention.operations import BACKWARD, FORWARD, HVP, JVP
from cuflash._attention.problem import Problem, refuse_forward_only, refuse_unknown_curve
from cuflash._attention.schema import DIRECTIONS, GRADIENT, MOVING, ROWS, TENSORS, tangent
from cuflash.jax._arrays import Arrays, in_words
from cuflash.jax._primitive import RULES, Rules, Signature, refuse_transpose

_RESULTS = ("out", "lse")  # that have derivatives


def gradients_for(problem: Problem, names: Iterable[str]) -> list[str]:
    """Those of the float inputs of these names. Raises if one matters and has none."""
    gradients = []
    for name in names:
        if name == "scale":
            raise NotImplementedError(
                "scale varies along both the queries and the keys, and such a scale has no "
                "gradient in cuflash; wrap it in jax.lax.stop_gradient"
            )
        if name == "softcap":
            raise NotImplementedError(
                "softcap has no gradient in cuflash; wrap it in jax.lax.stop_gradient or, to "
                "learn it, write it as a score mod"
            )
        if gradient := problem.row(name).gradient:  # a mask is flat in its arrays
            problem.reads(gradient)
            gradients.append(gradient)
    return gradients


@dataclass(frozen=True)
class _Call:
    """One of the operations, with its operands sorted by their roles."""

    signature: Signature
    problem: Problem
    inputs: Arrays
    state: Arrays
    linear: dict[str, Arrays]  # by `Problem.role`, and then by their primals' names

    @classmethod
    def of(cls, signature: Signature, operands: dict[str, Any]) -> Self:
        types = [getattr(x, "aval", x) for x in operands.values()]
        call = cls(signature, signature.on(types).problem(), {}, {}, {})
        for name, array in operands.items():
            if role := call.problem.role(name):
                call.linear.setdefault(role, {})[call.primal(name)] = array
            elif name in ROWS and ROWS[name] in TENSORS and name not in MOVING:
                call.state[name] = array
            else:
                call.inputs[name] = array
        return call

    def primal(self, name: str) -> str:
        return self.problem.row(name).name

    def directions(self, but: str = "") -> list[Arrays]:
        return [self.linear[x] for x in DIRECTIONS if x in self.linear and x != but]

    def derive(
        self, directions: list[Arrays], cotangent: Arrays | None, wanted: Iterable[str]
    ) -> Arrays:
        """A derivative at the same inputs. Its results, like its arguments, go by their primals."""
        row, wanted = self.problem.row, list(wanted)
        order = len(directions) + (cotangent is not None)
        refusal = _only_in_reverse([*(name for each in directions for name in each), *wanted])
        if order > 2:
            raise NotImplementedError("cuflash's attention has no third derivatives")
        if order > 1:
            if refusal:
                raise NotImplementedError(refusal)
            refuse_unknown_curve(self.problem)
        operands = self.inputs | self.state
        for role, direction in zip(DIRECTIONS, directions, strict=False):
            operands |= {tangent(name, role): x for name, x in direction.items()}
        if cotangent is None:
            operation, names = JVP, [tangent(name) for name in wanted]
        else:
            operation = HVP if directions else BACKWARD
            names = [str(row(name).gradient) for name in wanted]
            operands |= {str(row(name).gradient): x for name, x in cotangent.items()}
            if "dout" not in operands:
                operands["dout"] = jnp.zeros_like(self.state["out"])
        signature = replace(
            self.signature,
            operation=operation.name,
            results=tuple(dict.fromkeys([*operation.always_writes, *names])),
            unread=() if operation is BACKWARD else tuple(self.state),
            refusal=refusal if directions else "",  # which a gradient transposes away
        )
        return {self.primal(name): x for name, x in signature(operands).items()}


def _only_in_reverse(names: Iterable[str]) -> str:
    """Why the first of these arrays that has a gradient and no other derivative cannot move."""
    for name in (x for x in names if x not in (*MOVING, *_RESULTS)):
        return (
            f"{in_words(name)} has a gradient in cuflash, but no forward mode and no second "
            "derivatives; wrap it in jax.lax.stop_gradient"
        )
    return ""


def _jvp(signature: Signature, operands: Arrays, moved: Arrays) -> tuple[Arrays, Arrays]:
    call = _Call.of(signature, operands)
    refuse_forward_only(call.problem)
    if signature.operation == FORWARD.name:
        saving = tuple(dict.fromkeys([*signature.results, *call.problem.saved]))
        results = replace(signature, results=saving)(operands)
        call.state.update({name: results[name] for name in ("out", *call.problem.saved)})
        wanted = {name: name for name in signature.results if name in _RESULTS}
    else:
        results = signature(operands)
        wanted = {call.primal(name): name for name in signature.results}

    terms, cotangent = [], call.linear.get(GRADIENT)
    gradients = gradients_for(call.problem, (name for name in moved if name in call.inputs))
    if direction := {name: moved[name] for name in map(call.primal, gradients)}:
        terms.append(call.derive([*call.directions(), direction], cotangent, wanted))
    for role in call.linear:
        own = {call.primal(x): y for x, y in moved.items() if call.problem.role(x) == role}
        if own and role == GRADIENT:
            terms.append(call.derive(call.directions(), own, wanted))
        elif own:
            terms.append(call.derive([*call.directions(but=role), own], cotangent, wanted))

    def total(primal: str, like: jax.Array) -> jax.Array:
        # Under `vmap`, a term may lack the only operand that is mapped.
        found: jax.Array = functools.reduce(jnp.add, (term[primal] for term in terms))
        return found if found.shape == like.shape else jnp.broadcast_to(found, like.shape)

    return results, {x: total(primal, results[x]) for primal, x in wanted.items() if terms}


def _transpose(
    signature: Signature, operands: dict[str, Any], linear: list[str], cotangents: Arrays
) -> Arrays:
    call = _Call.of(signature, operands)
    if any(name in call.inputs for name in linear):
        refuse_transpose(signature, operands, linear)
    role = call.problem.role(linear[0])
    given = {call.primal(name): x for name, x in cotangents.items()}
    others, wanted = call.directions(but=role), map(call.primal, linear)
    if GRADIENT not in call.linear:
        found = call.derive(others, given, wanted)
    else:
        kept = None if role == GRADIENT else call.linear[GRADIENT]
        found = call.derive([*others, given], kept, wanted)

    def summed(name: str) -> jax.Array:
        """Over the axes that `vmap` has added, and that the operand is not mapped over."""
        array, shape = found[call.primal(name)], operands[name].aval.shape
        repeats = [i for i in range(signature.mapped_axes) if shape[i] != array.shape[i]]
        return array.sum(repeats, keepdims=True) if repeats else array

    return {name: summed(name) for name in linear}


RULES.update({x.name: Rules(_jvp, _transpose) for x in (FORWARD, BACKWARD, JVP, HVP)})
