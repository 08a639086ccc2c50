"""Checks of single values. Each message names the argument, what came and what is needed."""

import numbers
from typing import Any

import ml_dtypes
import numpy as np


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def is_integer(value: object) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def check_count(name: str, value: Any, lowest: int = 0) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if not lowest <= value < 2**31:
        raise ValueError(f"{name} is {value}; it must be at least {lowest} and less than 2**31")
    return int(value)


def check_real(name: str, value: Any, lowest: float, highest: float, needed: str) -> float:
    if type(value) is not float:
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        if isinstance(value, bool) or not isinstance(value, numbers.Real | ml_dtypes.bfloat16):
            raise TypeError(f"{name} is {value!r}; it must be a real number on the host")
        if not isinstance(value, int):  # NumPy would compare in the value's own narrow type
            value = float(value)
    if not lowest <= value <= highest:
        raise ValueError(f"{name} is {value!r}; it must be {needed}")
    return float(value)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")
    return value


def check_automatic(name: str, value: str) -> None:
    """For an option that chooses among the GPU's kernels, in a call that runs on the CPU."""
    if value != "auto":
        raise ValueError(
            f"{name} is {value!r}, but the arrays are on the CPU; pass GPU arrays, or {name}='auto'"
        )
