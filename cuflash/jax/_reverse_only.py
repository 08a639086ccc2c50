"""An identity that lets gradients through, and refuses every other derivative by name.

It is a primitive so that `vmap` inside `grad` maps the identity, and only `vmap` outside `jvp`
meets a tangent. A `custom_jvp` would map its tangents in both cases.
"""
# mypy: allow-untyped-calls

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cuflash.jax._arrays import Arrays


def reverse_only(what: str, arrays: Arrays) -> Arrays:
    """`what` names the function that takes the arrays."""
    same = _identity.bind(*arrays.values(), what=what, differentiated=False)
    return dict(zip(arrays, same, strict=True))


def _refuse(*_: Any, what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} has no forward mode and no second derivatives; it has first derivatives in "
        "reverse mode (jax.grad, jax.vjp, jax.jacrev)"
    )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], what: str, differentiated: bool) -> Any:
    if differentiated:
        _refuse(what=what)
    return _identity.bind(*primals, what=what, differentiated=True), [
        x if isinstance(x, ad.Zero) or x.dtype == jax.dtypes.float0 else _tangent.bind(x, what=what)
        for x in tangents
    ]


_identity = Primitive("cuflash_reverse_only")
_identity.multiple_results = True
_identity.def_abstract_eval(lambda *arrays, **_: arrays)
_identity.def_impl(lambda *arrays, **_: arrays)
ad.primitive_jvps[_identity] = _jvp
batching.primitive_batchers[_identity] = lambda xs, axes, **how: (_identity.bind(*xs, **how), axes)
mlir.register_lowering(_identity, lambda ctx, *values, **_: values)

# A tangent that may be transposed, but not worked out.
_tangent = Primitive("cuflash_reverse_only_tangent")
_tangent.def_abstract_eval(lambda tangent, what: tangent)
_tangent.def_impl(_refuse)
ad.deflinear2(_tangent, lambda cotangent, _, what: [cotangent])
batching.primitive_batchers[_tangent] = _refuse
mlir.register_lowering(_tangent, _refuse)
