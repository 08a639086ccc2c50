"""Every backend against the float64 reference: output, log-sum-exp and gradients.

Each dtype and pair of head dims costs a compilation, so those are listed here, and Hypothesis draws
everything that is a run-time value.
"""

import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import cuflash
from cuflash.testing import _tolerance as tolerance
from cuflash.testing._calls import call
from cuflash.testing._cases import Case, Layout, cases
from tests.support.backends import BACKENDS, EMULATED, JAX, check_drawn, on

MAIN_VARIANTS = [
    ("bfloat16", 64, 64),
    ("float16", 128, 128),
    ("bfloat16", 192, 128),
    ("bfloat16", 256, 256),
    ("float16", 16, 80),
    ("float32", 64, 64),
]
MORE_VARIANTS = [
    ("float16", 64, 64),
    ("bfloat16", 128, 128),
    ("bfloat16", 32, 32),
    ("bfloat16", 96, 96),
    ("bfloat16", 80, 80),
    ("float16", 32, 96),
    ("float16", 112, 48),
    ("bfloat16", 208, 144),
    ("float16", 160, 224),
    ("float16", 224, 160),
    ("float16", 256, 32),
    ("bfloat16", 64, 192),
    ("float32", 32, 96),
    ("float32", 128, 128),
    ("float32", 192, 128),
    ("float32", 256, 256),
    ("float64", 32, 32),
    ("float64", 256, 160),
]
VARIANTS = [
    backend.param(*variant, quick=variant == MAIN_VARIANTS[0])
    for backend in BACKENDS
    for variant in MAIN_VARIANTS + ([] if backend in (JAX, *EMULATED) else MORE_VARIANTS)
    if variant[0] in backend.dtypes
]

VIEWS = {
    "heads_first": Layout(swap=(-3, -2)),
    "fused_projection": Layout(padding=((-2, 4),), offset=64),
    "transposed": Layout(swap=(-2, -1)),
    "reversed": Layout(steps=((-3, -1), (-1, -1))),
    "stepped": Layout(steps=((-3, 2), (-1, 2))),
    "odd_rows": Layout(padding=((-1, 1),)),
    "misaligned": Layout(offset=1),
}


@pytest.mark.parametrize(("backend", "dtype", "head_dim", "value_dim"), VARIANTS)
def test_matches_the_reference(backend, dtype, head_dim, value_dim):
    longest = backend.longest
    several_tiles = Case(
        dtype, (), longest - 3, longest, 1, 2, head_dim, value_dim, options={"causal": True}
    )
    strategy = cases(dtype, head_dim, value_dim, longest)
    check_drawn(backend, strategy, f"{dtype} {head_dim} {value_dim}", several_tiles)


def test_few_of_those_draws_are_empty_and_many_cross_tiles_both_ways():
    drawn = []
    for backend in EMULATED:
        for variant in (each for each in MAIN_VARIANTS if each[0] in backend.dtypes):
            with mock.patch.object(backend, "check") as check:
                test_matches_the_reference(backend, *variant)
            drawn += [each.args[0] for each in check.call_args_list[1:]]  # the first is fixed
    empty = [case for case in drawn if 0 in case.logits]
    crossing = [case for case in drawn if min(case.queries, case.keys) > 128 and case not in empty]
    assert 0 < len(empty) < len(drawn) / 10
    assert len(crossing) > len(drawn) / 4


@on(*BACKENDS)
def test_batch_axes_that_do_not_merge(backend):
    layouts = {"q": Layout(swap=(-6, -4)), "k": Layout(steps=((-5, 0),))}
    three_axes = Case(batch=(2, 3, 2), queries=20, keys=33, layouts=layouts)
    strategy = cases("bfloat16", 64, 64, longest=40, batches=[(2, 3), (2, 3, 2), (3, 1, 2)])
    check_drawn(backend, strategy, "axes", three_axes)


@pytest.mark.quick
@on(*BACKENDS)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("extra", ["dout", "out"])
def test_common_views(backend, view, extra):
    layouts = dict.fromkeys(("q", "k", "v", extra), VIEWS[view])
    backend.check(
        Case(batch=(2,), queries=37, keys=50, kv_heads=2, given=(extra,), layouts=layouts)
    )


@on(*BACKENDS)
@pytest.mark.parametrize("axis", [-4, -3, -2, -1])
@pytest.mark.parametrize("names", [("k", "v"), ("q", "dout")], ids="_".join)
def test_broadcast_inputs_get_whole_gradients(backend, names, axis):
    layouts = dict.fromkeys(names, Layout(steps=((axis, 0),)))
    backend.check(Case(batch=(2,), queries=37, keys=50, kv_heads=2, group=2, layouts=layouts))


@pytest.mark.quick
@on(*BACKENDS)
@pytest.mark.parametrize("empty", [{"queries": 0}, {"keys": 0}, {"batch": (0,)}], ids=str)
@pytest.mark.parametrize("extra", [("dout", "dlse"), ("out",)], ids="_".join)
def test_zero_sizes(backend, empty, extra):
    backend.check(replace(Case(batch=(2,), queries=5, keys=7, group=2, given=extra), **empty))


@pytest.mark.quick
@on(*BACKENDS)
@pytest.mark.parametrize("scale", [0.0, -0.25])
def test_zero_and_negative_scales_keep_the_mask(backend, scale):
    backend.check(Case(queries=150, keys=140, options={"scale": scale, "causal": True}))


def relative_errors(backend, case):
    """Each result's error in the 2-norm, and that of the exact result rounded to its dtype."""
    arrays = case.arrays()
    exact = call(cuflash.reference, arrays, return_lse=False)
    results = backend.run(arrays, return_lse=False, **case.options)

    def error(name, result):
        return np.linalg.norm(result.astype(float) - exact[name]) / np.linalg.norm(exact[name])

    return (
        {name: error(name, result) for name, result in results.items()},
        {name: error(name, result.astype(case.dtype)) for name, result in exact.items()},
    )


@on(*(backend for backend in BACKENDS if "float32" in backend.dtypes))
def test_float32_is_float32_grade(backend):
    case = Case("float32", queries=backend.longest, keys=backend.longest, given=("dout",))
    errors, _ = relative_errors(backend, case)
    assert all(error < 1e-5 for error in errors.values()), errors


@on(*BACKENDS)
def test_errors_stay_near_the_rounding_of_the_result(backend):
    """Rounding P or dS, and then the result, gives sqrt(2) times the error of the last alone."""
    errors, floors = relative_errors(backend, Case(queries=150, keys=200, group=4, given=("dout",)))
    assert all(errors[name] < 2 * floors[name] for name in errors), (errors, floors)


@on(*BACKENDS)
def test_default_gradients_are_free_of_the_rounded_output(backend):
    """With a large mean in v, rounding the output loses what delta needs; k's mean passes it on."""
    case = Case(queries=64, keys=200, given=("dout",), sharpness=1e-6, mean=8)  # P rounds to 1
    default, _ = relative_errors(backend, case)
    fast, _ = relative_errors(backend, replace(case, options={"precision": "fast"}))
    assert default["dq"] < fast["dq"] / 4


def test_backward_can_be_called_again():
    arrays = Case(queries=20, keys=30).arrays()
    dout, dlse = arrays.pop("dout"), arrays.pop("dlse")
    _, backward = cuflash.attention_vjp(**arrays, return_lse=True)
    for cotangents in [(dout, dlse), (-dout,), (dout, dlse)]:
        found = backward(*cotangents)
        results = {"dq": found.dq, "dk": found.dk, "dv": found.dv}
        tolerance.assert_close(results, tolerance.expect(*arrays.values(), *cotangents))
        assert found.dbias is None
        assert found.dsinks is None


def test_numpy_memory_is_linear_in_the_length():
    def peak_bytes(length):
        arrays = Case("float32", queries=length, keys=length, head_dim=8, value_dim=8).arrays()
        tracemalloc.start()
        try:
            call(cuflash, arrays, causal=True)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(4096) <= 4 * peak_bytes(1024)
