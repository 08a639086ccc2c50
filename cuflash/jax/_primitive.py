"""The JAX primitive behind every operation: its types, its transformations and its lowerings."""
# mypy: allow-untyped-calls

import functools
import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from cuflash._core.arrays import ArraySpec
from cuflash._cuda.device import find_device
from cuflash._mods.twins import without_twins
from cuflash.jax import _handlers, _sharding, _twins
from cuflash.jax._arrays import Arrays
from cuflash.jax._call import ATTRIBUTE, OPERATIONS, TARGET, CustomCall

_primitive = Primitive("cuflash")
_primitive.multiple_results = True
_exported_loans: list[_twins.Loan] = []  # such a program is only bytes, and may run at any time
_BITS = "stats"  # unsigned to JAX, or `jax.debug_infs` would stop at the infinity of an empty row


@dataclass(frozen=True)
class Signature:
    """The parameter of the primitive: a `CustomCall` without its shapes.

    JAX's caches hold a callable parameter weakly, so they do not keep a mod's twin alive.
    """

    operation: str
    options: Any  # a NamedTuple of values that JSON can hold
    operands: tuple[str, ...]
    results: tuple[str, ...]
    mapped_axes: int = 0
    unread: tuple[str, ...] = ()  # operands that only its derivatives need
    refusal: str = ""  # why it cannot run, if it is there only to be transposed

    def on(self, arrays: Sequence[Any]) -> CustomCall:
        specs = {n: ArraySpec(x.shape, x.dtype) for n, x in zip(self.operands, arrays, strict=True)}
        options = self.options._asdict()
        if "choices" not in specs:  # a release that lacks them can then read the call
            options.pop("key_blocks", None)
        call = CustomCall(self.operation, options, specs, self.results, self.mapped_axes)
        if _BITS not in specs:
            return call
        stored = specs[_BITS]._replace(dtype=call.problem().spec(_BITS).dtype)
        return call._replace(operands=specs | {_BITS: stored})

    def __call__(self, operands: Arrays) -> Arrays:
        signature = replace(self, operands=tuple(operands))
        results = _primitive.bind(*operands.values(), signature=signature)
        return dict(zip(self.results, results, strict=True))


def refuse_transpose(signature: Signature, _: Any, linear: list[str], *rest: Any) -> NoReturn:
    raise NotImplementedError(
        f"cuflash's {signature.operation} has no transpose in {', '.join(linear)}; use jax.vjp"
    )


class Rules(NamedTuple):
    """An operation's derivatives. Arrays go by name, and a zero is left out."""

    # (operands, their tangents) -> (results, their tangents)
    jvp: Callable[[Signature, Arrays, Arrays], tuple[Arrays, Arrays]]
    # (operands, the names of those that are unknown, the results' cotangents) -> the unknowns'
    transpose: Callable[[Signature, dict[str, Any], list[str], Arrays], Arrays] = refuse_transpose


RULES: dict[str, Rules] = {}
"""By operation. The module that offers one adds its rules."""


def run(operation: str, options: Any, operands: Arrays, results: tuple[str, ...]) -> Arrays:
    """Applies one of `OPERATIONS` to arrays by name, and gives the named results."""
    return Signature(operation, options, (), results)(operands)


@functools.partial(jax.jit, static_argnames="signature")
def _compiled(*operands: jax.Array, signature: Signature) -> Any:
    if not isinstance(operands[0], jax.core.Tracer):  # JAX reruns it untraced, to find the cause
        raise FloatingPointError(
            f"invalid value (nan or inf) encountered in cuflash's {signature.operation}"
        )
    return _primitive.bind(*operands, signature=signature)


def _evaluate(*operands: jax.Array, signature: Signature) -> Any:
    """An eager call. It lends twins only while it runs, so its cached program serves any twin."""
    options, loans = _twins.lend(signature.options, f"{_twins.PROCESS}.{threading.get_ident()}")
    with jax.disable_jit(False):
        results = _compiled(*operands, signature=replace(signature, options=options))
    if loans and any(device.platform == "cpu" for device in results[0].devices()):
        jax.block_until_ready(results)
    return results


def _result_specs(call: CustomCall) -> list[ArraySpec]:
    return [
        spec._replace(dtype=np.dtype(f"u{spec.dtype.itemsize}")) if name == _BITS else spec
        for name, spec in call.result_specs().items()
    ]


def _result_types(*operands: Any, signature: Signature) -> list[Any]:
    if any(jax.export.is_symbolic_dim(size) for operand in operands for size in operand.shape):
        raise NotImplementedError("cuflash plans for fixed shapes: export one program for each")
    call = signature.on(operands)
    shardings = _sharding.result_shardings(call, [operand.sharding for operand in operands])
    return [
        operands[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
        for (shape, dtype), sharding in zip(_result_specs(call), shardings, strict=True)
    ]


def _vmap(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, signature: Signature
) -> tuple[Sequence[jax.Array], list[int]]:
    leading = (
        operand[None] if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    )
    signature = replace(signature, mapped_axes=signature.mapped_axes + 1)
    return _primitive.bind(*leading, signature=signature), [0] * len(signature.results)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Spares writing what nothing reads, such as the saved state in the first pass of a remat."""
    equation: JaxprEqn = rest[-1]  # JAX 0.12 puts the live inputs before it
    if not any(used):
        return [False] * len(equation.invars), None
    signature = equation.params["signature"]
    kept = {
        name: variable
        for name, variable, is_used in zip(signature.results, equation.outvars, used, strict=True)
        if is_used or name in OPERATIONS[signature.operation].always_writes
    }
    params = {"signature": replace(signature, results=tuple(kept))}
    return [True] * len(equation.invars), equation.replace(outvars=[*kept.values()], params=params)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, signature: Signature) -> Any:
    operands = dict(zip(signature.operands, primals, strict=True))
    moved = _nonzero(signature.operands, tangents)
    results, found = RULES[signature.operation].jvp(signature, operands, moved)
    return [results[x] for x in signature.results], [
        found[x] if x in found else ad.Zero(jax.typeof(results[x]).to_tangent_aval())
        for x in signature.results
    ]


def _transpose(cotangents: Sequence[Any], *arrays: Any, signature: Signature) -> list[Any]:
    operands, found = dict(zip(signature.operands, arrays, strict=True)), {}
    if given := _nonzero(signature.results, cotangents):
        linear = [name for name, x in operands.items() if ad.is_undefined_primal(x)]
        found = RULES[signature.operation].transpose(signature, operands, linear, given)
    return [found.get(name) for name in operands]


def _nonzero(names: Sequence[str], tangents: Sequence[Any]) -> Arrays:
    pairs = zip(names, tangents, strict=True)
    return {n: x for n, x in pairs if not isinstance(x, ad.Zero) and x.dtype != jax.dtypes.float0}


def _lower(on_platform: Callable[..., Any], ctx: Any, *values: Any, signature: Signature) -> Any:
    if signature.refusal:
        raise NotImplementedError(signature.refusal)
    read = [i for i, name in enumerate(signature.operands) if name not in signature.unread]
    signature = replace(signature, operands=tuple(signature.operands[i] for i in read), unread=())
    call = signature.on([ctx.avals_in[i] for i in read])
    lowered = functools.partial(on_platform, signature=signature)
    if _sharding.is_partitioned(call, ctx.module_context.axis_context):
        lowered = _sharding.partitioned(call, lowered, signature)
    return mlir.lower_fun(lambda *arrays: lowered(*(arrays[i] for i in read)))(ctx, *values)


def _lower_with_twins(ctx: Any, *values: Any, signature: Signature) -> Any:
    """XLA's executable owns its host callbacks, for as long as it exists or is running."""
    options, loans = _twins.lend(signature.options, uuid.uuid4().hex)
    module = ctx.module_context
    for loan in loans:
        if module.lowering_parameters.for_export:
            _exported_loans.append(loan)
        else:
            module.add_host_callback(loan)
    return _lower(_lower_for_cpu, ctx, *values, signature=replace(signature, options=options))


def _lower_for_cpu(*operands: jax.Array, signature: Signature) -> Sequence[jax.Array]:
    call = signature.on(operands)
    OPERATIONS[call.operation].check_cpu(call.problem())
    _handlers.finish_before_exit()
    return _custom_call(call, operands)


def _lower_for_cuda(*operands: jax.Array, signature: Signature) -> Sequence[jax.Array]:
    call = replace(signature, options=without_twins(signature.options)).on(operands)
    plan = call.plan(find_device())
    if not plan.steps:  # the results are empty, and XLA may refuse an empty CUDA graph
        return [jnp.zeros(*spec) for spec in _result_specs(call)]
    scratch = ArraySpec((max(plan.scratch_bytes, 1),), np.dtype(np.uint8))
    if _BITS in call.operands:
        operands = _unfused(operands)
    results = _custom_call(call._replace(scratch_bytes=plan.scratch_bytes), operands, scratch)[:-1]
    return _unfused(results) if _BITS in call.results else results


def _unfused(arrays: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """Keeps XLA from fusing a call with the slices by which a scan stacks and unstacks its state.

    Fused, a forward pass runs twice, and each layer has addresses of its own: XLA keeps records
    for 16 sets, so a deeper stack enters Python at every layer. It sees through a tuple's barrier.
    """
    return tuple(map(jax.lax.optimization_barrier, arrays))


def _custom_call(
    call: CustomCall, operands: Sequence[jax.Array], *extra: ArraySpec
) -> Sequence[jax.Array]:
    results = [jax.ShapeDtypeStruct(*spec) for spec in (*_result_specs(call), *extra)]
    return jax.ffi.ffi_call(TARGET, results)(*operands, **{ATTRIBUTE: call.encode()})


_handlers.register()
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_result_types)
batching.primitive_batchers[_primitive] = _vmap
partial_eval.dce_rules[_primitive] = _drop_unused
prim_requires_devices_during_lowering.add(_primitive)  # for `custom_partitioning`
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
mlir.register_lowering(_primitive, _lower_with_twins, platform="cpu")
mlir.register_lowering(_primitive, functools.partial(_lower, _lower_for_cuda), platform="cuda")
