"""`ScoreMod` and `MaskMod`: one line of CUDA C, its named arguments, and its NumPy twin.

A Python function is traced into a formula, which gives both the line and the twin.
"""

import copy
import functools
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, SupportsIndex, TypeAlias, TypeVar

import ml_dtypes
import numpy as np

from cuflash._core.arrays import Array, Shape
from cuflash._mods.check import MATH, Fact, Kind, check
from cuflash._mods.fingerprint import fingerprint
from cuflash._mods.formula import Formula, spell
from cuflash._mods.syntax import POSITIONS, ModError
from cuflash._mods.trace import TraceError, trace
from cuflash._mods.twins import check_twin

Function: TypeAlias = Callable[..., Any]
Forms: TypeAlias = tuple[tuple[Shape, str], ...]
_AnyMod = TypeVar("_AnyMod", bound="_Mod")

_KEYWORDS = (
    "alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char(8_t|16_t|32_t)?|"
    "class|co_(await|return|yield)|compl|concept|const(eval|expr|init)?|continue|decltype|default|"
    "(const|dynamic|reinterpret|static)_cast|delete|do|double|else|enum|explicit|export|extern|"
    "false|float|for|friend|goto|if|inline|int|long|mutable|namespace|new|noexcept|not|not_eq|"
    "nullptr|operator|or|or_eq|private|protected|public|register|requires|return|short|signed|"
    "sizeof|static|static_assert|struct|switch|template|this|thread_local|throw|true|try|typedef|"
    "typeid|typename|union|unsigned|using|virtual|void|volatile|wchar_t|while|xor|xor_eq"
)
_TAKEN = {
    "a built-in variable": re.compile("|".join(("score", *POSITIONS))),
    "a math function or constant": re.compile(f"({'|'.join(MATH)})f?|INFINITY"),
    "a C++ keyword": re.compile(_KEYWORDS),
}
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_NOT_IN_AN_EXPRESSION = re.compile(r"//|/\*|[;{}#\\]|[^\t -~]")
_TRACED: dict[object, tuple[str, Formula]] = {}
_KINDS: dict[str, Kind] = {"b": "truth", "i": "flag", "u": "flag", "f": "real"}


class ModSpec(NamedTuple):
    """A `ScoreMod` or a `MaskMod` without its arrays, which travel as "score_mod.NAME"."""

    expression: str
    scalars: tuple[tuple[str, int | float], ...] = ()
    floats: tuple[str, ...] = ()  # which scalars are floats: as cache keys, 1 and 1.0 are equal
    arrays: tuple[tuple[str, int], ...] = ()  # (name, rank)
    twin: Callable[..., Any] | None = None


sys.modules["cuflash._problem"] = sys.modules[__name__]  # where 0.1.0's pickles look for ModSpec


class _Mod:
    _VARIABLES: ClassVar[tuple[str, ...]]
    _function: Function | None = None  # the reference calls it, and not its formula
    _forms: Forms | None = None  # of the arrays that it was made for, if JAX has replaced them

    def __init__(
        self, expression: Function | str, /, *, numpy: Function | None = None, **arguments: Any
    ) -> None:
        kind = type(self).__name__
        scalars: dict[str, int | float] = {}
        self._arrays: dict[str, Array] = {}
        for name, value in arguments.items():
            _check_name(kind, name)
            if getattr(value, "ndim", 0):
                self._arrays[name] = value
            else:
                number = _check_scalar(f"{kind}'s {name}", value)
                scalars[name] = bool(number) if callable(expression) and _is_bool(value) else number
        if callable(expression):
            if numpy is not None:
                raise TypeError(f"{kind} has a function and numpy=; only a line of C needs a twin")
            self._function = expression
            expression, numpy = self._traced(expression, scalars | self._arrays)
        else:
            expression = self._checked(expression, numpy, scalars | self._arrays)
        self._spec = ModSpec(
            expression,
            scalars=tuple(scalars.items()),
            floats=tuple([name for name, value in scalars.items() if isinstance(value, float)]),
            arrays=tuple([(name, array.ndim) for name, array in self._arrays.items()]),
            twin=numpy,
        )

    def _traced(self, function: Function, arguments: dict[str, Any]) -> tuple[str, Formula]:
        if (same := fingerprint(function)) is None:
            return self._traced_anew(function, arguments)
        seen = [
            (x.shape, x.dtype) if name in self._arrays else type(x) for name, x in arguments.items()
        ]
        key = same, self._VARIABLES, *arguments, *seen
        if (found := _TRACED.get(key)) is None:
            found = self._traced_anew(function, arguments)
            if len(_TRACED) >= 1024:
                _TRACED.clear()
            if not self._closes_over:
                _TRACED[key] = found
        return found

    def _traced_anew(self, function: Function, arguments: dict[str, Any]) -> tuple[str, Formula]:
        try:
            formula = self._formula(function, arguments)
        except TypeError as error:
            call = ", ".join([*self._VARIABLES, *(f"{name}=..." for name in arguments)])
            raise TypeError(f"{type(self).__name__} cannot trace f({call}): {error}") from error
        except OverflowError as error:
            raise ValueError(
                f"{type(self).__name__}'s function has an integer too large for the value that it "
                f"meets ({error}); convert that value first, as in x.astype(np.uint64)"
            ) from error
        try:
            return spell(formula), formula
        except ModError as error:
            raise ValueError(f"{type(self).__name__}'s function {error}") from None

    def _formula(self, function: Function, arguments: dict[str, Any]) -> Formula:
        try:
            return trace(function, self._VARIABLES, arguments)
        except (TypeError, IndexError) as error:  # as JAX raises for a symbol of ours
            if "jax" not in sys.modules or (isinstance(error, TraceError) and not _in_jax(error)):
                raise
        from cuflash._mods.jaxpr import Translation

        translation = Translation(function, arguments)
        formula = trace(translation, self._VARIABLES, arguments)
        self._arrays |= translation.closed()
        return formula

    def _checked(self, expression: object, twin: Function | None, arguments: dict[str, Any]) -> str:
        kind = type(self).__name__
        line = _check_expression(kind, expression)
        if twin is not None:
            check_twin(kind, twin, (*self._VARIABLES, *arguments))
        variables = [("score", Fact("dual"))] if "score" in self._VARIABLES else []
        variables += [(name, _fact(x)) for name, x in arguments.items()]
        try:
            check(line, tuple(variables))
        except ModError as error:
            raise ValueError(f"{kind}'s expression {line!r} {error}") from None
        return line

    @property
    def _closes_over(self) -> bool:
        return any(name[0] == "_" for name in self._arrays)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A pickle is a call of the public constructor. A subclass's may take anything."""
        if type(self) not in MODS.values() or (self._closes_over and not self._function):
            return super().__reduce_ex__(protocol)
        added = {name: x for name, x in vars(self).items() if name != "_forms"}
        spec, function = added.pop("_spec"), added.pop("_function", None)
        twin = None if function else spec.twin
        arrays = {name: x for name, x in added.pop("_arrays").items() if name[0] != "_"}
        arguments = dict(spec.scalars, numpy=twin, **arrays)
        return functools.partial(type(self), function or spec.expression, **arguments), (), added

    def __repr__(self) -> str:
        scalars = (f"{name}={value}" for name, value in self._spec.scalars)
        arrays = (
            f"{name}=<{x.dtype} {x.shape}>" if hasattr(x, "dtype") else f"{name}={x!r}"
            for name, x in self._arrays.items()
        )
        return (
            f"{type(self).__name__}({', '.join([repr(self._spec.expression), *scalars, *arrays])})"
        )


class ScoreMod(_Mod):
    """Replaces each logit by a function of it, fused into the forward and backward kernels.

        def t5(score, b, h, i, j, table):
            return score + table[h, np.clip(j - i, -128, 128) + 128]

        ScoreMod(t5, table=table)

    Its derivatives are automatic: `backward(dout, wrt=["table"])` gives `dmod["table"]`.

    Args:
        expression: A function of the score (as every other option leaves it), the example, the
            head, the query's position and the key's, and then of the arguments by keyword. It is
            traced once, now, and may use operators, indexing and NumPy's elementwise functions.
            For `cuflash.jax` it may use JAX's instead, and close over JAX arrays.
            Or one line of CUDA C over `score`, `example`, `head`, `q_pos`, `kv_pos` and the
            arguments.
        numpy: For a line of C on NumPy arrays, the same in NumPy. It is passed whichever of those
            names its signature has, the positions as index arrays that broadcast together.
        **arguments: Numbers, and arrays that lie where q does. An index that is out of range is
            clamped. New values compile nothing, unless they are the first to need 64-bit
            arithmetic.

    Raises:
        TypeError: For a function that cannot be traced, such as one with an `if` on a position.
        ValueError: For a mistake in a line of C.
    """

    _VARIABLES = ("score", *POSITIONS)


class MaskMod(_Mod):
    """Hides the keys where a function, or a line of C, is false. Tiles that it empties are skipped.

        MaskMod(lambda b, h, i, j, prefix: (j < prefix[b]) | (j <= i), prefix=prefix)

    The arguments are those of `ScoreMod`, but there is no score.
    """

    _VARIABLES = POSITIONS


MODS = {"score_mod": ScoreMod, "mask_mod": MaskMod}
ScoreMod.__module__ = MaskMod.__module__ = "cuflash"  # as pickles name them


def as_mod(keyword: str, value: object) -> Any:
    """A call's `score_mod` or `mask_mod`. A bare function makes a new mod, so is never stale."""
    kind = MODS[keyword]
    if isinstance(value, kind):
        if value._forms is None or value._forms == forms_of(value._arrays):
            return value
        if value._closes_over:
            raise ValueError(
                f"{keyword} was traced on arrays of {value._forms}, and now holds arrays of "
                f"{forms_of(value._arrays)}; make the mod anew, or pass the function its arrays "
                "by keyword"
            )
        return copy.copy(value)  # which traces it again
    if not callable(value):
        raise TypeError(
            f"{keyword} is of type {type(value).__name__}; "
            f"it must be a cuflash.{kind.__name__} or a function"
        )
    return kind(value)


def forms_of(arrays: Mapping[str, Array]) -> Forms:
    """All that tracing can learn of them."""
    return tuple(
        (x.shape, x.dtype.name if x.dtype.kind in "biu" else "float") for x in arrays.values()
    )


def split_mod(mod: _Mod) -> tuple[ModSpec, dict[str, Array]]:
    """What can be part of a cache key, and the arrays by their names in the expression."""
    return mod._spec, mod._arrays


def with_arrays(mod: _AnyMod, arrays: dict[str, Array]) -> _AnyMod:
    """The same mod on other arrays, of the same types and shapes."""
    other = object.__new__(type(mod))
    vars(other).update(vars(mod), _arrays=arrays)
    return other


def _in_jax(error: Exception) -> bool:
    """Whether JAX had the symbol, as when `jnp.float32(i)` asks it for an array."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__", "").startswith("jax.") for frame, _ in frames)


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool) or getattr(value, "dtype", None) == np.bool_


def _fact(argument: Any) -> Fact:
    if isinstance(argument, int | float):
        return Fact("real" if isinstance(argument, float) else "flag")
    letter = getattr(getattr(argument, "dtype", None), "kind", "")  # not every library's has one
    return Fact(_KINDS.get(letter, "unknown"), argument.ndim)


def _check_expression(kind: str, expression: object) -> str:
    if not isinstance(expression, str):
        raise TypeError(
            f"{kind}'s expression is of type {type(expression).__name__}; it must be a Python "
            "function or a string of CUDA C"
        )
    line = expression.strip()
    if not line:
        raise ValueError(f"{kind}'s expression is empty; it must be one C expression")
    if found := _NOT_IN_AN_EXPRESSION.search(line):
        raise ValueError(
            f"{kind}'s expression {line!r} contains {found[0]!r}; it must be one C expression "
            "on one line of ASCII, with no statement or comment"
            + (", and / divides integers" if found[0] == "//" else "")
        )
    return line


@functools.lru_cache(maxsize=1024)
def _check_name(kind: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{kind} has an argument named {name!r}; a name must be an ASCII letter, "
            "then letters, digits and underscores"
        )
    for owner, pattern in _TAKEN.items():
        if pattern.fullmatch(name):
            raise ValueError(f"{kind} has an argument named {name!r}, which is {owner}; rename it")


def _check_scalar(label: str, value: Any) -> int | float:
    if isinstance(value, np.ndarray):
        value = value[()]
    if isinstance(value, float | np.floating | ml_dtypes.bfloat16):
        return float(value)
    if not isinstance(value, int | np.integer | np.bool_):
        hint = ", so pass x[None] and read it as x[0]" * (getattr(value, "shape", None) == ())
        raise TypeError(
            f"{label} is of type {type(value).__name__}; it must be an int, float or bool on the "
            f"host, or an array with at least one axis{hint}"
        )
    if not -(2**31) <= int(value) < 2**31:
        raise ValueError(f"{label} is {value}; an integer must fit in 32 bits, or lie in an array")
    return int(value)
