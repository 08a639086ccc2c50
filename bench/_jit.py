"""cuflash and its peers, each as a function under `jax.jit`, so that all pay for one dispatch."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax

import cuflash.jax
from cuflash._core.arrays import Array
from cuflash._cuda.arrays import to_host
from cuflash.bench._attention import FORWARD, Attention, Contender, Shape
from cuflash.bench._cases import NotRunError, Run
from cuflash.bench._check import RESULTS

Function: TypeAlias = Callable[[Any, Any, Any], Any]

_UNFUSED_MATRICES = 4  # the scores, their softmax, and the gradient of each
_AUTOTUNING = threading.Lock()  # XLA tries its unfused kernels out, on T x S matrices of their own


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def to_jax(array: Array) -> Any:
    return None if array is None else jax.device_put(to_host(array))


def from_jax(xp: Any, array: jax.Array) -> Array:
    return xp.from_dlpack(array.block_until_ready()) if on_gpu() else xp.asarray(array)


def contenders(attention: Attention) -> dict[str, Contender]:
    """Each of FUNCTIONS, on one copy of the arrays."""
    arrays = [to_jax(attention.arrays.get(name)) for name in ("q", "k", "v", "dout")]
    return {name: functools.partial(_jitted, name, arrays) for name in FUNCTIONS}


def compile_for(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Contenders compile side by side, except XLA's, of which several would fill the GPU."""
    with _AUTOTUNING if name == "xla" else contextlib.nullcontext():
        return jax.jit(function).lower(*arguments).compile()


def both_passes(function: Function, q: Any, k: Any, v: Any, dout: Any) -> tuple[Any, ...]:
    """Each of RESULTS."""
    out, pull = jax.vjp(function, q, k, v)
    return out, *pull(dout)


def _jitted(name: str, arrays: Sequence[Any], attention: Attention, direction: str) -> Run:
    attend = FUNCTIONS[name](attention.shape)
    if name == "fa3" and direction != FORWARD and _overruns_its_scratch(attention.shape):
        raise NotRunError("its JAX build's unmasked backward pass overruns its scratch")

    def run(q: Any, k: Any, v: Any, dout: Any) -> tuple[Any, ...]:
        return (attend(q, k, v),) if direction == FORWARD else both_passes(attend, q, k, v, dout)

    compiled = compile_for(name, run, *arrays)
    sizes: Any = compiled.memory_analysis()  # as XLA laid them out
    peak = int(sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes)

    def results() -> dict[str, Array]:
        dout = arrays[3] if direction == FORWARD else to_jax(attention.exact().dout)
        found = zip(RESULTS, compiled(*arrays[:3], dout), strict=False)
        return {name: from_jax(attention.xp, array) for name, array in found}

    _require_memory(peak, "its buffers")
    return Run(functools.partial(compiled, *arrays), results, {"peak_bytes": peak})


def _require_memory(size: int, what: str) -> None:
    """Running out is slow, because XLA waits and retries, so see it coming where that is easy."""
    limit = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit and size > limit:
        raise NotRunError(f"{what} would not fit in XLA's {limit / 2**30:.0f} GiB")


def _cuflash(shape: Shape) -> Function:
    return functools.partial(cuflash.jax.attention, **shape.options)


def _cudnn(shape: Shape) -> Function:
    if not on_gpu():
        raise NotRunError("needs a GPU")
    if shape.dtype == "float32":
        raise NotRunError("has no float32")
    return _through_jax(shape, "cudnn")


def _flash_attention_3(shape: Shape) -> Function:
    if not on_gpu():
        raise NotRunError("needs a GPU")
    if shape.head_dim != 128 or shape.dtype == "float32":
        raise NotRunError("is built for 16-bit types at head dim 128 only")
    if jax.devices()[0].compute_capability != "9.0":
        raise NotRunError("needs a Hopper GPU")
    try:
        package = importlib.import_module("flash_attn3_jax")
    except ImportError as error:
        raise NotRunError(f"needs the package flash-attn3-jax ({error})") from error
    return functools.partial(
        package.flash_mha, is_causal=shape.causal, window_size=shape.window or (-1, -1)
    )


def _overruns_its_scratch(shape: Shape) -> bool:
    """flash-attn3-jax 0.2.3 allocates rows in 128s, and without a mask its kernel writes 80s."""
    rows = shape.queries or shape.length
    return not shape.causal and rows + -rows % 80 > rows + -rows % 128


def _unfused(shape: Shape) -> Function:
    matrix = 4 * shape.batch * shape.heads * shape.length * (shape.queries or shape.length)
    _require_memory(_UNFUSED_MATRICES * matrix, f"{_UNFUSED_MATRICES} float32 T x S matrices")
    return _through_jax(shape, "xla")


def _through_jax(shape: Shape, implementation: Literal["cudnn", "xla"]) -> Function:
    return functools.partial(
        jax.nn.dot_product_attention,
        is_causal=shape.causal,
        local_window_size=shape.window,
        implementation=implementation,
    )


FUNCTIONS: dict[str, Callable[[Shape], Function]] = {
    "cuflash": _cuflash,
    "cudnn": _cudnn,
    "fa3": _flash_attention_3,
    "xla": _unfused,
}
