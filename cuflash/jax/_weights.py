"""`attention_weights` for JAX. Its derivative is as large as it is, so XLA works that out."""
# mypy: allow-untyped-calls

from dataclasses import replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from cuflash._attention.operations import WEIGHTS
from cuflash._attention.problem import Problem, refuse_forward_only
from cuflash._attention.weights import as_attention
from cuflash.jax._arrays import Arrays, in_words, take_array, wide
from cuflash.jax._attention import as_operands, check, may_jit
from cuflash.jax._primitive import RULES, Rules, Signature, run
from cuflash.jax._traced import split_scale, split_window, with_traced


def attention_weights(q: ArrayLike, k: ArrayLike, **options: Any) -> jax.Array:
    """`cuflash.attention_weights`, with the options of `cuflash.jax.attention`.

    It has derivatives of any order, in both modes, with respect to q, k, `scale`, `bias` and
    `sinks`. But `softcap` and `page_table` leave only the last two, and `score_mod` the last.

    Returns:
        The matrix by which `attention` multiplies v, (..., H, T, S) in float32.

    Raises:
        ValueError, TypeError: For a wrong shape, dtype or option, while tracing or lowering.
        NotImplementedError: Where any other derivative is used. A loss may ignore the weights.
    """
    arguments = as_attention(q, take_array("k", k), options)
    arguments["scale"], scale = split_scale(arguments["scale"])
    arguments["window"], window = split_window(arguments["window"])
    problem, inputs = with_traced(*check(arguments), scale, window)
    return (_jitted_weigh if may_jit(problem) else _weigh)(problem, inputs)


def _weigh(problem: Problem, inputs: Arrays) -> jax.Array:
    return run(WEIGHTS.name, problem.options, as_operands(problem, inputs), ("weights",))["weights"]


_jitted_weigh = jax.jit(_weigh, static_argnums=0)


def _jvp(signature: Signature, inputs: Arrays, moved: Arrays) -> tuple[Arrays, Arrays]:
    """Each weight grows by as much as its logit outgrows the row's lse."""
    problem: Problem = signature.on([*inputs.values()]).problem()
    if problem.is_fp8:
        refuse_forward_only(problem)
    weights = shares = signature(inputs)["weights"]
    if problem.options.dropout:
        whole = replace(signature, options=signature.options._replace(dropout=0.0))
        shares = whole({name: x for name, x in inputs.items() if name != "seed"})["weights"]
    # A mask is flat in its arrays.
    moved = {n: x for n, x in moved.items() if n != "v" and problem.row(n).kind != "rule"}
    sinks = moved.pop("sinks", None)
    terms = (_logits_tangent(problem, inputs, weights, *each) for each in moved.items())
    logits = jnp.where(shares == 0, 0, sum(terms))
    lse = (shares * logits).sum(-1, keepdims=True)
    if sinks is not None:
        lse += (1 - shares.sum(-1, keepdims=True)) * sinks[..., None, None]
    return {"weights": weights}, {"weights": (weights * (logits - lse)).astype(weights.dtype)}


RULES[WEIGHTS.name] = Rules(_jvp)


def _logits_tangent(
    problem: Problem, inputs: Arrays, weights: jax.Array, name: str, tangent: jax.Array
) -> Any:
    """What one input's tangent adds to that of the logits."""
    options, tangent = problem.options, tangent.astype(wide(problem.dtype))
    obstacles = {
        "score_mod": options.score_mod,
        "softcap": options.softcap and name != "bias",
        "page_table": problem.pool and name != "bias",
    }
    causes = [f" beside {option}" for option, is_given in obstacles.items() if is_given]
    if name not in ("q", "k", "bias"):
        return _missing.bind(tangent.sum(), what=in_words(name))
    if causes:
        return _missing.bind(tangent.sum(), what=name + causes[0])
    if name == "bias":
        return tangent
    # Padding may hold NaN, which stays out of gradients.
    sides = {x: jnp.where(jnp.isfinite(inputs[x]), inputs[x], 0) for x in "qk"} | {name: tangent}
    q, k = (sides[x].astype(tangent.dtype) for x in "qk")
    groups = jnp.broadcast_to(k[..., None, :], (*k.shape[:-1], problem.group, k.shape[-1]))
    k = groups.reshape(*k.shape[:-2], problem.heads, k.shape[-1])
    exact = problem.arithmetic.splits_floats or problem.arithmetic.refines
    sharding = jax.typeof(weights).sharding  # with explicit mesh axes, q's and k's may differ
    products = jnp.einsum(
        "...thd,...shd->...hts",
        q,
        k,
        precision="highest" if exact else "default",
        out_sharding=sharding if any(sharding.spec) else None,
    )
    return products * (problem.scale * inputs.get("scale", 1))


def _refuse(*_: Any, what: str) -> NoReturn:
    raise NotImplementedError(
        f"attention_weights has no derivative with respect to {what}; "
        "wrap its result in jax.lax.stop_gradient"
    )


# A term of a tangent that raises only if it is needed, so that a model may return its weights.
_missing = Primitive("cuflash_missing_derivative")
_missing.def_abstract_eval(lambda term, what: term)
_missing.def_impl(_refuse)
ad.deflinear2(_missing, _refuse)
batching.defvectorized(_missing)
mlir.register_lowering(_missing, _refuse)
