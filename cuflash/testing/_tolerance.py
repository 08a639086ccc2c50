"""How far a result may lie from the float64 reference, element by element.

Nothing here is tuned to an implementation's output. Each rounding that a correct kernel makes is
carried through the problem's own magnitudes to the results:

- products take their operands at the width in `Arithmetic`, so the weights P and the logits'
  gradient dS are rounded to 16 bits (or TF32) before they meet v, k, q and dout, or with
  precision="high" to the sum of two 16-bit parts;
- FP8 keys and values enter exactly, and each of their scales is one more float32 product;
- sums are float32 and truncate, so their error grows with their length, but along one sequence
  only up to 16,384 terms: a longer sum must be taken in runs;
- they line terms up by exponent, so a subnormal float16 counts there as the smallest normal one;
- exp and log are the hardware's approximations, and their arguments are float32;
- float32 attention with precision="high" does all that in float64, except that a score mod may
  have float32 constants, and a deterministic dbias or dmod is summed in fixed point;
- a soft cap's tanh, and each function in a score mod, is good to 6e-5 if P is rounded as coarsely;
- an error in a score passes through the cap and the mod, and changes their derivatives too;
- delta = dout . out reads the rounded output with precision="fast", and else one 6 bits finer;
- any float32 number under 2^-126 may be flushed to 0: a weight, an operand, a term or a sum;
- the result is rounded to its dtype, and with `value_dim` so are dk's two terms.

Errors e_j in a sum are taken to add up to at most |sum e_j| + 5 sqrt(sum e_j^2), and never more
than sum |e_j|. The first term allows for roundings that all lean the same way, as they do on
constant inputs. The second is over eight standard deviations of independent ones. The worst case
alone would be sqrt(length) times wider, and would pass anything on a long sequence.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from cuflash import reference
from cuflash._core.arrays import Array
from cuflash._cuda.arrays import to_host
from cuflash.reference._attention import Dense, summed_at, summed_to, transpose
from cuflash.reference._pages import over_pages
from cuflash.testing._values import limits

_SPREAD = 5
_FLOAT32 = 2.0**-24
_FLOAT64 = 2 * 2.0**-53  # the reference rounds as much again
_TF32 = 2.0**-11  # rounded to nearest: the tensor cores alone would truncate
_SPLIT_TF32 = 3 * 2.0**-20  # a TF32 part, and corrections whose factors are both bfloat16
_RESIDUAL = 2.0**-6  # the share of the output's rounding that a saved byte fails to restore
_FUNCTION_ULPS = 8  # of an exp or a log, with the arithmetic on its argument
_QUICK_TANH = 6e-5
_MOD_FUNCTIONS = 4  # how many functions' errors one mod may add up
_DIFFERENCE = 2.0**-15  # a NumPy twin's derivative is its mean slope over less than this
_LONGEST_SUM = 16384
_TINY = 2.0**-126  # float32's smallest normal number


class Expected(NamedTuple):
    value: Array
    error: Array  # the most allowed


class Arithmetic(NamedTuple):
    """The largest relative error of each kind of rounding."""

    stored: float  # to the arrays' dtype
    inputs: float  # of q, k, v and dout on entering a product
    computed: float  # of P and dS on entering a product
    saved: float  # of the output as the backward pass reads it
    working: float  # of everything between the products
    underflow: float  # absolute, near zero
    normal: float = 0  # the size that a subnormal input counts as in a sum

    @classmethod
    def of(cls, dtype: Any, precision: str) -> Self:
        info, fast = limits(dtype), precision == "fast"
        unit = float(info.eps) / 2
        underflow = max(float(info.smallest_subnormal) / 2, _TINY)
        if info.bits == 16:
            computed = unit**2 if precision == "high" else unit
            saved = unit * (1 if fast else _RESIDUAL)
            return cls(unit, 0, computed, saved, _FLOAT32, underflow, float(info.tiny))
        if info.bits == 32 and precision != "high":
            operand = _TF32 if fast else _SPLIT_TF32
            return cls(unit, operand, operand, unit, unit, underflow)
        return cls(unit, 0, 0, _FLOAT64 / 2, _FLOAT64, underflow)

    @property
    def unwidened(self) -> "Arithmetic":
        """For the steps that stay as coarse as float32 where the rest is widened to float64."""
        return self._replace(working=max(self.working, min(self.stored, _FLOAT32)))

    @property
    def tanh(self) -> float:
        return _QUICK_TANH if self.computed > _QUICK_TANH else _FUNCTION_ULPS * self.working

    def summed(self, length: int) -> float:
        """Tensor cores truncate to float32 after every few terms."""
        return (_FUNCTION_ULPS + length / 2) * self.working

    def of_inputs(self, a: Array, b: Array, is_scaled: bool = False) -> Array:
        """The error of a @ b^T, for two of the call's arrays. If b `is_scaled`, then FP8 numbers
        enter in its place, and none of those is subnormal in 16 bits."""
        relative = 2 * self.inputs + self.summed(a.shape[-1])
        floors = (a, self.normal), (transpose(b), 0 if is_scaled else self.normal)
        lined_up = (np.sign(x) * np.maximum(abs(x), floor) for x, floor in floors)
        return relative * _product(*lined_up) + _flushed(a, transpose(b))

    def of_operand(self, a: Array, length: int, gain: Array = 1.0) -> Array:
        """The error that each element of P or dS takes on in a product of `length` terms."""
        relative = self.computed + self.inputs + self.summed(length)
        return relative * abs(a) + np.minimum(abs(a), gain * self.underflow)

    def finish(self, value: Array, error: Array) -> Expected:
        return Expected(value, error + self.stored * (abs(value) + error) + self.underflow)


def _product(errors: Array, b: Array) -> Array:
    """How large errors @ b can be. `errors` has the signs that a shared bias would give it."""
    likely = abs(errors @ b) + _SPREAD * np.sqrt(np.square(errors) @ np.square(b))
    return np.minimum(likely, abs(errors) @ abs(b))


def _flushed(a: Array, b: Array, gain: float = 1) -> Array:
    """What a @ b loses if every operand and term is flushed, and the sum then grows by `gain`."""
    operands = abs(a).sum(axis=-1, keepdims=True) + abs(b).sum(axis=-2, keepdims=True)
    return _TINY * (operands + max(1, gain) * a.shape[-1])


def _row_sum(errors: Array) -> Array:
    return _product(errors, np.ones((errors.shape[-1], 1)))


def _sum(total: Callable[[Array], Array], errors: Array) -> Array:
    """How large a `total` of the errors can be."""
    likely = abs(total(errors)) + _SPREAD * np.sqrt(total(np.square(errors)))
    return np.minimum(likely, total(abs(errors)))


def _run(rows: Array) -> int:
    """How many terms of a sum over these rows may truncate one after another."""
    return int(min(rows.shape[-2], _LONGEST_SUM))


def _size(values: Array) -> Array:
    return np.where(np.isfinite(values), abs(values), 0)


class _Errors:
    """The errors of a forward pass, under the names that `Dense` gives to the values."""

    def __init__(self, dense: Dense, rounding: Arithmetic, of_products: Array = 0) -> None:
        """`of_products` is an error of q k^T beside that of its arithmetic."""
        self.dense, self.rounding = dense, rounding
        self.step = _FUNCTION_ULPS / 2 * rounding.working  # of a sum, or of a change of base
        self.capped: Array = 0
        self.cap_slope: Array = 0
        keys = dense.k.shape[-2]
        self.dropped = dense.weights * dense.kept
        logits = np.where(dense.visible, self._of_logits(of_products), 0)
        # Only a logit that its error can lift to the largest can take its place.
        above = np.where(dense.visible, dense.logits + logits - np.nan_to_num(dense.max), 0)
        self.max = above.max(axis=-1, keepdims=True, initial=0)
        self.max += (self.step + _FLOAT32) * _size(dense.max) + _TINY

        # An absolute error in a logit, or in the row's log-sum-exp, is a relative one in a weight.
        lse_size = _size(dense.lse) + np.log1p(keys)
        logits += self.step * (1 + _size(dense.logits) + lse_size)
        self.logits = logits
        sink = self.step * (1 + _size(dense.sink) + lse_size)
        growth = self._growth(dense.logits, logits).sum(axis=-1, keepdims=True)
        largest = np.maximum(logits.max(axis=-1, keepdims=True, initial=0), sink)
        total = np.minimum(np.log1p(growth + self._growth(dense.sink, sink)), largest)
        total += rounding.summed(_run(dense.k))
        self.lse = total + _FLOAT32 * lse_size
        self.weights = self._of_weight(dense.weights, self._growth(dense.logits, logits + total))
        self.sink_weight = self._of_weight(
            dense.sink_weight, self._growth(dense.sink, sink + total)
        )

    def _growth(self, logit: Array, error: Array) -> Array:
        """weight * expm1(error), even where the first underflows and the second overflows."""
        with np.errstate(over="ignore"):
            lse = np.where(self.dense.lse == -np.inf, 0, self.dense.lse)
            return np.exp(logit - lse + error) * -np.expm1(-error)

    @staticmethod
    def _of_weight(weight: Array, growth: Array) -> Array:
        """A weight stays under 1, and is lost whole if its error can take it under _TINY."""
        return np.minimum(growth, 1) + np.where(
            weight - growth < _TINY, np.minimum(weight, _TINY), 0
        )

    def _of_logits(self, of_products: Array) -> Array:
        dense, rounding, variant = self.dense, self.rounding, self.dense.variant
        of_inputs = rounding.of_inputs(dense.q, dense.k, is_scaled=variant.k_scale is not None)
        error = abs(dense.scale) * (of_inputs + of_products)
        if cap := variant.softcap:  # |tanh''| < 1, and the derivative is 1 - tanh^2
            error = error * np.minimum(1, dense.cap_slope() + error / cap)
            error += (rounding.tanh + self.step) * abs(dense.capped)
            self.capped = error
            self.cap_slope = (2 * abs(dense.capped) + error) * error / cap**2 + self.step
        if variant.bias is not None or variant.alibi_slopes is not None:
            bias = 0 if variant.bias is None else _size(np.asarray(variant.bias, np.float64))
            error += self.step * (abs(dense.capped) + bias + _size(dense.biased))
        if variant.score_mod is not None:
            score = np.where(dense.visible, dense.biased, 0)
            error = np.where(dense.visible, error, 0) + self.step * abs(score)
            own = rounding.tanh + _MOD_FUNCTIONS * _FUNCTION_ULPS * rounding.unwidened.working
            own *= 1 + abs(score) + _size(dense.logits)
            reach = error + _DIFFERENCE * (1 + abs(score))
            self._in_mod = own, score, reach
            error = own + _change(dense.modified, score, error)
        return error

    def of_mod_slope(self, slope: Callable[[Array], Array]) -> Array:
        """The error of a derivative of the score mod, which is this function of the score."""
        if self.dense.variant.score_mod is None:
            return 0
        own, score, reach = self._in_mod
        return own + _change(slope, score, reach) + _DIFFERENCE**2

    def of_dropped(self, length: int) -> Array:
        """The error of the weights that dropout leaves, in a product of `length` terms."""
        dense = self.dense
        rounded = self.rounding.of_operand(self.dropped, length, dense.kept)
        return self.weights * dense.kept + rounded


def _change(function: Callable[[Array], Array], x: Array, reach: Array) -> Array:
    """How far a function moves when x does, if it does not turn twice within reach."""
    centre = function(x)
    return np.maximum(abs(function(x + reach) - centre), abs(function(x - reach) - centre))


def expect(
    q: Array, k: Array, v: Array = None, dout: Array = None, dlse: Array = None, **options: Any
) -> dict[str, Expected]:
    """What attention must give: "out" and "lse" and, with `dout`, the gradients of `wrt`."""
    given = {"q": q, "k": k, "v": v, "dout": dout, "dlse": dlse, **options}
    return over_pages(_expect_unpaged, given)


def _expect_unpaged(
    q: Array,
    k: Array,
    v: Array,
    dout: Array,
    dlse: Array,
    *,
    precision: str = "default",
    deterministic: bool = False,
    wrt: Collection[str] | None = None,
    return_max: bool = False,
    **options: Any,
) -> dict[str, Expected]:
    dense, rounding = Dense(q, k, v, **options), Arithmetic.of(q.dtype, precision)
    errors = _Errors(dense, rounding)
    out_error = _product(errors.of_dropped(_run(dense.k)), dense.v)
    stored = options.get("v_scale")  # which multiplies the finished sum, as dropout's factor does
    gain = np.max(dense.kept, initial=1) * np.max(
        abs(np.asarray(1 if stored is None else stored)), initial=1
    )
    out_error += _flushed(errors.dropped, dense.v, gain)
    expected = {
        "out": rounding.finish(dense.like_q(dense.out), dense.like_q(out_error)),
        "lse": Expected(dense.like_q(dense.lse)[..., 0], dense.like_q(errors.lse)[..., 0]),
    }
    if return_max:
        expected["max"] = Expected(*(dense.like_q(x)[..., 0] for x in (dense.max, errors.max)))
    if dout is not None:
        expected |= _expect_gradients(dense, rounding, errors, dout, dlse, deterministic, wrt)
    return expected


def _delta_error(
    dense: Dense, rounding: Arithmetic, errors: _Errors, dout: Array, dweights: Array
) -> Array:
    """Delta = dout . out inherits the forward pass's errors through the output."""
    keys, summands = _run(dense.k), _product(errors.dropped, dense.v)
    return (
        _row_sum(errors.of_dropped(keys) * dweights)
        + _row_sum(abs(dout) * _flushed(errors.dropped, dense.v))
        + _flushed(dout[..., None, :], dense.out[..., None])[..., 0]
        + _row_sum(dout * summands) * (rounding.inputs + rounding.summed(keys))
        + _row_sum(dout * dense.out) * (rounding.saved + rounding.summed(dout.shape[-1]))
        + _row_sum(dout * np.minimum(abs(dense.out), rounding.underflow))
    )


class _Gradient(NamedTuple):
    """A gradient with respect to some stage of the logits, on its way back through them."""

    value: Array
    leaning: Array  # the error that comes from the weights, and so follows its signs
    shift: Array  # the error that does not
    gain: Array = 1  # it may be rounded before any of its factors is applied, or after

    @classmethod
    def of(
        cls, weights: Array, weight_error: Array, difference: Array, difference_error: Array
    ) -> Self:
        """For the product of these two, each with its error."""
        shift = (weights + weight_error) * difference_error
        return cls(weights * difference, weight_error * difference, shift)

    def times(self, factor: Array, error: Array = 0) -> "_Gradient":
        shift = self.shift * (abs(factor) + error) + abs(self.value + self.leaning) * error
        gain = self.gain * np.maximum(1, abs(factor))
        return _Gradient(self.value * factor, self.leaning * factor, shift, gain)

    def error_of(self, total: Callable[[Array], Array], rounding: Arithmetic, length: int) -> Array:
        """The error of `total` of it, which is a sum of `length` terms."""
        rounded = rounding.of_operand(abs(self.value) + abs(self.shift), length, self.gain)
        signed = self.leaning + np.copysign(rounded, self.leaning)
        return total(signed) + total(self.shift)


def _expect_gradients(
    dense: Dense,
    rounding: Arithmetic,
    errors: _Errors,
    dout: Array,
    dlse: Array,
    deterministic: bool,
    wrt: Collection[str] | None,
) -> dict[str, Expected]:
    exact: Any = dense.backward(dout, dlse, wrt=wrt)
    keys, queries = _run(dense.k), dense.group * _run(dense.q)
    dout, dlse = dense.cotangents(dout, dlse)
    dweights = dout @ transpose(dense.v)
    delta = (dout * dense.out).sum(axis=-1, keepdims=True)

    # dS = P (dP - delta), and a sink is a key whose dP is 0.
    delta_error = _delta_error(dense, rounding, errors, dout, dweights)
    difference = np.where(dense.visible, dense.kept * dweights - delta + dlse, 0)
    difference_error = dense.kept * rounding.of_inputs(dout, dense.v) + delta_error
    dlogits = _Gradient.of(dense.weights, errors.weights, difference, difference_error)
    leaning = np.copysign(delta_error, delta)
    dsink = _Gradient.of(dense.sink_weight, errors.sink_weight, dlse - delta, leaning)
    dbiased = dlogits.times(dense.mod_slope(dense.biased), errors.of_mod_slope(dense.mod_slope))
    dproducts = dbiased.times(dense.cap_slope(), errors.cap_slope).times(dense.scale)

    dq = dproducts.error_of(lambda error: _product(error, dense.k), rounding, keys)
    dk = dproducts.error_of(lambda error: _product(transpose(error), dense.q), rounding, queries)
    dv = _product(transpose(errors.of_dropped(queries)), dout)
    dq += _flushed(dproducts.value, dense.k, abs(dense.scale))
    dk += _flushed(transpose(dproducts.value), dense.q, abs(dense.scale))
    dv += _flushed(transpose(errors.dropped), dout)
    expected = {"dq": rounding.finish(exact.dq, dense.like_q(dq))}
    dk, dv = dense.like_k(dk), dense.like_k(dv)
    if exact.dv is None:  # it and the rest of dk may each be rounded before they are added
        of_values = dense.like_k(transpose(errors.dropped) @ dout)
        own = (..., slice(dense.value_dim))
        parts = (exact.dk[own] - of_values, dk[own]), (of_values, dv)
        dk[own] = sum(rounding.finish(*part).error for part in parts)
    else:
        expected["dv"] = rounding.finish(exact.dv, dv)
    expected["dk"] = rounding.finish(exact.dk, dk)
    summing = rounding.unwidened if deterministic else rounding
    if exact.dbias is not None:
        expected["dbias"] = _expect_sum(exact.dbias, dense.variant.bias, dbiased, summing)
    if exact.dsinks is not None:
        value, error = _expect_sum(
            np.expand_dims(exact.dsinks, (-2, -1)), dense.variant.sinks, dsink, rounding
        )
        expected["dsinks"] = Expected(value[..., 0, 0], error[..., 0, 0])
    for name, value in exact.dmod.items():
        places = dense.mod_places(name)
        slopes = partial(dense.read_slopes, name, places)
        terms = dlogits.times(slopes(dense.biased), errors.of_mod_slope(slopes))
        expected[f"dmod.{name}"] = _expect_sum(
            value, dense.mod_floats[name], terms, summing, places
        )
    return expected


def _expect_sum(
    exact: Array, operand: Array, gradient: _Gradient, rounding: Arithmetic, places: Array = None
) -> Expected:
    """For the gradient of an operand that is broadcast, or else read at these `places`."""
    total, terms = partial(summed_to, exact.shape), gradient.value.size // max(1, exact.size)
    if places is not None:
        total = partial(summed_at, exact.shape, places)
        terms = int(total(gradient.value != 0).max(initial=0))
    error = gradient.error_of(partial(_sum, total), rounding, terms)
    return Arithmetic.of(np.asarray(operand).dtype, "default").finish(exact, error)


def expect_product(a: Array, b: Array, dtype: Any, precision: str = "default") -> Expected:
    """What `numpy.matmul(a, b)` must give, as a result of this dtype."""
    exact = reference.matmul(a, b)
    precision = "fast" if precision == "fast" else "default"  # matmul always sums in float32
    rows, columns = np.atleast_2d(a), b[None] if b.ndim == 1 else transpose(b)
    error = Arithmetic.of(a.dtype, precision).of_inputs(rows.astype(float), columns.astype(float))
    return Arithmetic.of(dtype, precision).finish(exact, error.reshape(exact.shape))


def excess(actual: Array, expected: Expected) -> Array:
    """Each element's error over its allowance. NaN, or a wrong infinity, gives infinity."""
    largest, actual = float(limits(actual.dtype).max), np.asarray(actual).astype(np.float64)
    # Near the end of the dtype's range, an infinity stands for every number beyond it.
    overflowed = np.isinf(actual) & (np.sign(actual) * np.nan_to_num(expected.value) > largest / 2)
    beyond = np.copysign(np.maximum(largest, abs(expected.value)), actual)
    actual = np.where(overflowed, beyond, actual)
    with np.errstate(all="ignore"):
        ratio = abs(actual - expected.value) / expected.error
    return np.where(actual == expected.value, 0, np.where(np.isnan(ratio), np.inf, ratio))


def assert_close(results: Mapping[str, Array], expected: Mapping[str, Expected]) -> None:
    """Holds each of `results` to `expected[name]`, and names the worst element of any that fail."""
    failures = []
    for name, result in results.items():
        actual, (value, error) = to_host(result), expected[name]
        if actual.shape != value.shape:
            raise AssertionError(f"{name} has shape {actual.shape}; it must be {value.shape}")
        ratio = excess(actual, expected[name])
        if wrong := np.count_nonzero(ratio > 1):
            worst = tuple(map(int, np.unravel_index(ratio.argmax(), ratio.shape)))
            failures.append(
                f"{name}{list(worst)} is {float(actual[worst]):.9g}; it must be "
                f"{value[worst]:.9g} ± {error[worst]:.3g} ({wrong} of {ratio.size} are wrong)"
            )
    if failures:
        raise AssertionError("\n".join(failures))
