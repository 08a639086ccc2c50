"""An identity that lets gradients through, and refuses every other derivative by name."""
# mypy: allow-untyped-calls

import functools
from typing import Any, NoReturn

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cuflash.jax._arrays import Arrays


def _refuse(*_: Any, what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} has no forward mode and no second derivatives; it has first derivatives in "
        "reverse mode (jax.grad, jax.vjp, jax.jacrev)"
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def reverse_only(what: str, arrays: Arrays) -> Arrays:
    """`what` names the function that takes the arrays."""
    return arrays


@functools.partial(reverse_only.defjvp, symbolic_zeros=True)
def _first(what: str, primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
    moved = {
        name: x
        if isinstance(x, SymbolicZero) or x.dtype == jax.dtypes.float0
        else _tangent.bind(x, what=what)
        for name, x in tangents[0].items()
    }
    return _held(what, primals[0]), moved


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _held(what: str, arrays: Arrays) -> Arrays:
    return arrays


_held.defjvp(lambda what, *_: _refuse(what=what))

# A tangent that may be transposed, but not worked out.
_tangent = Primitive("cuflash_reverse_only")
_tangent.def_abstract_eval(lambda tangent, what: tangent)
_tangent.def_impl(_refuse)
ad.deflinear2(_tangent, lambda cotangent, _, what: [cotangent])
batching.primitive_batchers[_tangent] = _refuse
mlir.register_lowering(_tangent, _refuse)
