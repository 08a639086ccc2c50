"""A mod's NumPy twin (its formula, or its `numpy=`): how it travels, and how it is called."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from cuflash._core.arrays import Array
from cuflash._mods.dual import Dual
from cuflash._mods.syntax import POSITIONS

_Options = TypeVar("_Options")


def twins_of(options: Any) -> dict[str, Any]:
    """Those of the mods among any operation's options, by the option's name."""
    mods = ((name, getattr(options, name, None)) for name in ("score_mod", "mask_mod"))
    return {name: mod.twin for name, mod in mods if mod and mod.twin is not None}


def with_twins(options: _Options, twins: Mapping[str, Any]) -> _Options:
    given: Any = options
    mods = {name: getattr(given, name)._replace(twin=twin) for name, twin in twins.items()}
    return cast(_Options, given._replace(**mods)) if mods else options


def without_twins(options: _Options) -> _Options:
    """As a GPU needs them. In a cache key, a twin would keep all that it has captured alive."""
    return with_twins(options, dict.fromkeys(twins_of(options)))


def bind_twin(
    spec: Any, arrays: Mapping[str, Array], real: type = np.float32, trained: Iterable[str] = ()
) -> Callable[..., Array]:
    """A mod's twin as a function of the built-in variables alone.

    It reads floats as `real`, and the `trained` arrays as dual numbers.
    """
    twin = spec.twin
    assert twin is not None
    arguments = dict(spec.scalars) | {name: _widened(array, real) for name, array in arrays.items()}
    arguments |= {name: Dual.of_array(name, arguments[name]) for name in trained}
    names = _twin_names(twin, ("score", *POSITIONS, *arguments))

    def call(**variables: Array) -> Array:
        result = twin(**{name: x for name, x in (variables | arguments).items() if name in names})
        if result is None:  # which NumPy would read as NaN, or as False
            raise TypeError(
                f"the numpy= of {spec.expression!r} returned None; it must return an array"
            )
        return result

    return call


def _widened(array: Array, real: type) -> Array:
    """The expression reads a narrow element as an int64 or a float, so its twin does too."""
    wide = np.dtype(np.int64 if array.dtype.kind in "biu" else real)
    if array.itemsize >= wide.itemsize:
        return array
    return array.astype(wide).view(_WidenedIntegers) if wide.kind == "i" else array.astype(wide)


class _WidenedIntegers(np.ndarray):
    """Computes in int64, but a narrower view is one of int32 data, as in `salt.view("u4")`."""

    def view(self, *args: Any, **keywords: Any) -> Any:
        plain = np.asarray(self)
        if self.dtype == np.int64 and np.empty(1, np.int64).view(*args, **keywords).itemsize < 8:
            plain = plain.astype(np.int32)
        return plain.view(*args, **keywords)


def _twin_names(twin: Callable[..., Any], offered: Iterable[str]) -> list[str]:
    """Those of the `offered` names that a twin takes."""
    parameters = inspect.signature(twin).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [name for name in offered if takes_all or name in parameters]


def check_twin(kind: str, twin: Any, offered: tuple[str, ...]) -> None:
    try:
        inspect.signature(twin).bind(**dict.fromkeys(_twin_names(twin, offered)))
        hash(twin)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{kind}'s numpy= cannot be used ({error}); it must be a function whose parameters "
            f"are among {', '.join(offered)}"
        ) from None
