"""Tells when tracing a function is sure to give what it gave before, so that a call can skip that.

A function qualifies if all that it can reach is immutable: numbers, NumPy, and functions like
itself. Anything else, such as a list or a configuration object, has it traced again.
"""

import builtins
import dis
import functools
import math
from types import CodeType, FunctionType
from typing import Any

import numpy as np

_BUILT_IN = "abs all any bool divmod enumerate float int len max min pow range round sum zip"
_FIXED = (
    None,
    np,
    math,
    np.where,
    np.clip,
    *(getattr(builtins, name) for name in _BUILT_IN.split()),
)
_FIXED_IDS = {id(each) for each in _FIXED}
_EFFECTS = ("IMPORT_NAME", "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_DEEPEST = 8  # which also ends the walk through a recursive function


class _Mutable(Exception):
    pass


def fingerprint(function: Any) -> object:
    """Equal for two functions only if they do the same. None if that cannot be told."""
    try:
        return _of(function, _DEEPEST)
    except (_Mutable, KeyError, ValueError):  # the others are for names that are not yet bound
        return None


def _of(value: Any, depth: int) -> object:
    kind = type(value)
    if id(value) in _FIXED_IDS or (kind is np.ufunc and getattr(np, value.__name__, None) is value):
        return id(value)
    if depth and kind is FunctionType and not value.__dict__:
        return value.__code__, *[_of(each, depth - 1) for each in _reached(value)]
    if depth and kind is tuple:
        return tuple([_of(each, depth - 1) for each in value])
    if kind in (int, float, bool, str) or isinstance(value, np.number):
        return kind, repr(value)  # 1, 1.0 and True are equal, and so are 0.0 and -0.0
    raise _Mutable


def _reached(function: Any) -> list[Any]:
    if (names := _global_names(function.__code__)) is None:
        raise _Mutable
    known = function.__globals__
    reached = [known[x] if x in known else function.__builtins__[x] for x in names]
    if function.__closure__:
        reached += [cell.cell_contents for cell in function.__closure__]
    if function.__defaults__ or function.__kwdefaults__:
        reached += function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
    return reached


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """Those that it, or code within it, loads. None if it may have state of its own."""
    steps = [*dis.get_instructions(code)]
    inner = [_global_names(x) for x in code.co_consts if isinstance(x, CodeType)]
    if "random" in code.co_names or None in inner or any(x.opname in _EFFECTS for x in steps):
        return None
    own = [x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return tuple(dict.fromkeys([*own, *(name for names in inner for name in names or ())]))
