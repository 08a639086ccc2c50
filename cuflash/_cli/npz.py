"""Reads q, k, v and dout from a user's .npz file, and says how it was understood or why not."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from cuflash._attention.problem import describe
from cuflash._attention.schema import Options
from cuflash._cli.terminal import UsageError
from cuflash._core.arrays import Array, ArraySpec, DType

LAYOUTS = {"bthd": "(..., T, H, D)", "bhtd": "(..., H, T, D)"}
DTYPES = ("float16", "bfloat16", "float32")

# Keys are compared in lower case, with only their letters and digits.
_SPELLINGS = {
    "q": ("q", "query", "queries", "querystates"),
    "k": ("k", "key", "keys", "keystates"),
    "v": ("v", "value", "values", "valuestates"),
    "dout": ("dout", "do", "doutput", "gradout", "gradoutput"),
}
_HOW_TO_SAVE = "save them with numpy.savez(FILE, q=q, k=k, v=v)"
_MOST_HEADS = 128  # a longer axis is taken for the sequence


class Inputs(NamedTuple):
    arrays: dict[str, Array]  # q, k, v and dout: contiguous, (B, T, H, D), of one dtype
    notes: list[str]  # every liberty taken with the file


def shipped() -> AbstractContextManager[Path]:
    """The path of the GPT-2 activations that come with the package."""
    return resources.as_file(resources.files("cuflash._cli") / "data" / "gpt2.npz")


def read(path: Path, layout: str | None = None, dtype: str | None = None) -> Inputs:
    """Raises UsageError, naming the file, unless it holds one valid attention call."""
    notes: list[str] = []
    try:
        stored = _load(path, notes)
        numbers = {name: _as_numbers(name, array, notes) for name, array in stored.items()}
        target = np.dtype(dtype or _choose_dtype(numbers, notes))
        arrays = _arrange({n: _convert(n, a, target) for n, a in numbers.items()}, layout, notes)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    return Inputs(arrays, notes)


def _load(path: Path, notes: list[str]) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            start = file.read(8)
    except OSError as error:
        raise UsageError(error.strerror) from error
    if not start.startswith(b"PK"):
        kinds = {b"\x93NUMPY": "a .npy file, which holds one array", b"\x80": "a pickle"}
        kind = next((k for magic, k in kinds.items() if start.startswith(magic)), "not a .npz file")
        raise UsageError(
            f"this is {kind if start else 'an empty file'}; for q, k and v, {_HOW_TO_SAVE}"
        )
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            keys = _match_keys(archive.files, notes)
            return {name: _load_array(archive, key) for name, key in keys.items()}
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own
        raise UsageError(f"the archive is damaged or cut short ({error}); save it again") from error


def _load_array(archive: np.lib.npyio.NpzFile, key: str) -> Array:
    try:
        array = archive[key]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise UsageError(f"{key} holds pickled Python objects; it must be a plain array") from error
    if not isinstance(array, np.ndarray):
        raise UsageError(f"{key} is not a NumPy array; {_HOW_TO_SAVE}")
    return array


def _match_keys(keys: list[str], notes: list[str]) -> dict[str, str]:
    """The file's key for each of q, k, v and, if it is there, dout."""
    if any(key.endswith(".pkl") for key in keys):
        raise UsageError(f"this is a pickled checkpoint; for q, k and v, {_HOW_TO_SAVE}")
    found = {}
    for name, spellings in _SPELLINGS.items():
        matches = [key for key in keys if re.sub("[^a-z0-9]", "", key.lower()) in spellings]
        if len(matches) > 1:
            raise UsageError(f"{_listed(matches)} could each be {name}; keep one")
        if matches:
            found[name] = matches[0]
    if missing := [name for name in "qkv" if name not in found]:
        raise UsageError(
            f"no array is named {' or '.join(missing)} (found: {_listed(keys) or 'none'}); "
            f"{_HOW_TO_SAVE}"
        )
    if renamed := [f"{key} as {name}" for name, key in found.items() if key != name]:
        notes.append(f"read {', '.join(renamed)}")
    if unused := [key for key in keys if key not in found.values()]:
        notes.append(f"did not use {_listed(unused)}")
    return found


def _as_numbers(name: str, array: Array, notes: list[str]) -> Array:
    dtype = array.dtype
    if dtype == np.dtype("V2"):  # how numpy.savez stores bfloat16
        notes.append(f"read the untyped 2-byte elements of {name} as bfloat16")
        return array.view(ml_dtypes.bfloat16)
    if dtype.kind in "iu" and dtype.itemsize == 2:
        raise UsageError(
            f"{name} has dtype {dtype}, which could be numbers or the bits of 16-bit floats; "
            "save .astype('float32') for numbers, or .view(ml_dtypes.bfloat16) for bfloat16's bits"
        )
    if dtype.kind not in "fiu":
        raise UsageError(f"{name} has dtype {dtype}; it must hold real numbers of 16 bits or more")
    return array


def _choose_dtype(arrays: dict[str, Array], notes: list[str]) -> str:
    names = sorted({arrays[name].dtype.name for name in "qkv"})
    if len(names) == 1 and names[0] in DTYPES:
        return str(names[0])
    notes.append(f"converted {' and '.join(names)} to float32; --dtype chooses another type")
    return "float32"


def _convert(name: str, array: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype, copy=False)
        if np.isfinite(converted).all():
            return converted
        if count := np.count_nonzero(~np.isfinite(array)):
            raise UsageError(f"{name} holds {count} NaN or infinite value(s); all must be finite")
    raise UsageError(f"{name} holds values too large for {dtype}; rescale it, or change --dtype")


def _arrange(arrays: dict[str, Array], layout: str | None, notes: list[str]) -> dict[str, Array]:
    """Brings every array to (B, T, H, D), and makes up a dout if there is none."""
    shapes = ", ".join(f"{name} is {array.shape}" for name, array in arrays.items())
    for name, array in arrays.items():
        if array.ndim < 2 or array.size == 0:
            raise UsageError(
                f"{name} has shape {array.shape}; "
                "it must be (..., T, H, D) or (T, D), and not empty"
            )
    if len({array.ndim for array in arrays.values()}) > 1:
        raise UsageError(f"{shapes}; they must have the same number of axes")
    shape = (*arrays["q"].shape[:-1], arrays["v"].shape[-1])
    if "dout" not in arrays:
        notes.append("there is no dout, so the backward pass gets seeded normal noise")
        noise = np.random.default_rng(0).standard_normal(shape, np.float32)
        arrays = {**arrays, "dout": noise.astype(arrays["q"].dtype)}
    if len(shape) == 2:
        notes.append("read the axes as (T, D): one head")
        readings = {"bthd": {name: array[:, None] for name, array in arrays.items()}}
    else:
        readings = {"bthd": arrays, "bhtd": {n: a.swapaxes(-3, -2) for n, a in arrays.items()}}
        readings = {layout: readings[layout]} if layout else readings
    chosen = _choose_layout(readings, shapes)
    if arrays["dout"].shape != shape:
        raise UsageError(f"dout has shape {arrays['dout'].shape}; it must be the output's, {shape}")
    if chosen == "bhtd" and not layout:
        notes.append(f"read the axes as {LAYOUTS[chosen]}; --layout sets their order")
    return {
        name: np.ascontiguousarray(array.reshape(-1, *array.shape[-3:]))
        for name, array in readings[chosen].items()
    }


def _choose_layout(readings: dict[str, dict[str, Array]], shapes: str) -> str:
    """The one order of axes in which q, k and v fit together, or else the clearly likelier one."""
    fitting, misfits = [], []
    for layout, arrays in readings.items():
        q, k, v = (ArraySpec(arrays[name].shape, arrays[name].dtype) for name in "qkv")
        try:
            describe(q, k, v, Options())
            fitting.append(layout)
        except ValueError as error:
            misfits.append(f"{shapes}: read as {LAYOUTS[layout]}, {error}")
    if not fitting:
        raise UsageError(misfits[0])
    if len(fitting) == 1:
        return fitting[0]
    first, second = readings["bthd"]["k"].shape[-3:-1]
    if first >= second:
        return "bthd"
    if second > _MOST_HEADS:
        return "bhtd"
    raise UsageError(
        f"{shapes}: k could be {first} tokens of {second} heads (--layout bthd) "
        f"or {first} heads of {second} tokens (--layout bhtd); say which"
    )


def _listed(keys: Iterable[str], most: int = 8) -> str:
    names = list(keys)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
