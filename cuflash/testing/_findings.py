"""A finding as plain data, and its replay. docs/fuzzing.md describes the format.

It holds the arrays' bytes, not their recipe, so it outlives changes to the strategies and to
NumPy's random numbers.
"""

import base64
import json
import os
import pprint
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cuflash
from cuflash._core.arrays import Array
from cuflash._cuda.device import UnavailableError, find_device
from cuflash.testing import _mods
from cuflash.testing._block_lists import listed
from cuflash.testing._calls import memory_of
from cuflash.testing._cases import arguments
from cuflash.testing._fuzz import Finding
from cuflash.testing._problems import DTYPES, Problem
from cuflash.testing._subjects import ARRAYS, BACKENDS, Backend, Target, backends, check, expected
from cuflash.testing._variants import pair

_FORMAT, _VERSION = "cuflash finding", 1
_DTYPES = (*DTYPES, "float64", "float8_e4m3fn", "int32", "int64", "uint32", "bool")


def _expression(mod: partial[Any]) -> str:
    """Its line of C, or the name of its function."""
    return str(getattr(mod.args[0], "__name__", mod.args[0]))


_MODS = {_expression(mod): mod for mod in vars(_mods).values() if isinstance(mod, partial)}

_SCRIPT = '''\
"""Replays a finding of `cuflash fuzz`. Run it from the folder that was fuzzed."""

import sys

from cuflash import testing

FINDING = {data}

sys.path.insert(0, "")
# testing.load_finding(FINDING).arguments() gives the arrays and options.
testing.replay(FINDING)
print("The finding is gone.")
'''

Source = str | os.PathLike[str] | Mapping[str, Any]


def load_finding(finding: Source) -> Problem:
    """The call that a finding of `cuflash fuzz` holds. It runs nothing that the finding names.

    Args:
        finding: The path of a saved finding, or its parsed JSON.

    Raises:
        ValueError: If it is no finding, is damaged, or needs a newer cuflash.
    """
    return read(finding)


def replay(finding: Source) -> float:
    """Repeats a finding's check, on the function or backend that it names, which this imports.

    Args:
        finding: The path of a saved finding, or its parsed JSON.

    Returns:
        If the fault is gone, the largest error over its tolerance.

    Raises:
        AssertionError: If a result is still wrong. Whatever the target raises passes through.
        ValueError: As `load_finding` does.
    """
    saved = read(finding)
    saved.require_gpu()
    return check(saved.subject, saved)


class Saved(NamedTuple):
    subject: Backend | Target
    return_lse: bool
    options: Mapping[str, Any]
    stored: Mapping[str, Any]

    def arrays(self) -> dict[str, Array]:
        return {name: _decode(array) for name, array in self.stored.items()}

    def arguments(self) -> dict[str, Any]:
        return arguments(self.arrays(), self.options)

    def require_gpu(self) -> None:
        """The lack of a GPU must not pass for the fault."""
        if isinstance(self.subject, Target):
            if self.subject.arrays == "cupy":
                find_device()
        elif self.subject not in backends():
            raise UnavailableError(find_device().hopper_refusal)  # or its own, with no GPU at all


def as_json(finding: Finding) -> str:
    return json.dumps(_as_data(finding), indent=2, allow_nan=False) + "\n"


def as_script(finding: Finding) -> str:
    return _SCRIPT.format(data=pprint.pformat(_as_data(finding), sort_dicts=False, width=100))


def _as_data(finding: Finding) -> dict[str, Any]:
    subject, case = finding.trial
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "cuflash": cuflash.__version__,
        "message": finding.message,
        "target" if isinstance(subject, Target) else "backend": asdict(subject),
        "return_lse": case.return_lse,
        "options": {name: _encode(value) for name, value in case.options.items()},
        "arrays": {name: _encode(array) for name, array in case.arrays().items()},
    }


def read(finding: Source) -> Saved:
    label = "the finding" if isinstance(finding, Mapping) else os.fspath(finding)
    try:
        data = finding if isinstance(finding, Mapping) else json.loads(Path(finding).read_bytes())
    except (ValueError, RecursionError) as error:
        advice = "run a script with python" if label.endswith(".py") else "it may be cut short"
        raise ValueError(f"{label} is not JSON ({error}); {advice}") from error
    if not isinstance(data, Mapping) or data.get("format") != _FORMAT:
        raise ValueError(f"{label} is not a finding, such as `cuflash fuzz --save` writes")
    if (version := data.get("version")) != _VERSION:
        newer = isinstance(version, int) and version > _VERSION
        raise ValueError(
            f"{label} has version {version!r}, and cuflash {cuflash.__version__} reads version "
            f"{_VERSION}; {'upgrade cuflash' if newer else 'it is damaged'}"
        )
    try:
        options = {name: _decode(value) for name, value in data["options"].items()}
        saved = Saved(_subject(data), data["return_lse"], options, data["arrays"])
        expected(saved.arrays(), options)  # what the reference refuses must not pass for the fault
    except Exception as error:
        what = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{label} is damaged: {what}") from error
    return saved


def _subject(data: Mapping[str, Any]) -> Backend | Target:
    if "backend" in data:
        return Backend(_one_of(BACKENDS, data["backend"]["name"]))
    return Target(str(data["target"]["name"]), _one_of(ARRAYS, data["target"]["arrays"]))


def _one_of(choices: tuple[str, ...], name: str) -> str:
    if name not in choices:
        raise ValueError(f"{name!r} is none of {', '.join(choices)}")
    return name


def _encode(value: Any) -> Any:
    """Each `partial` stays one: the arrays "OPTION.NAME" complete it."""
    if isinstance(value, np.ndarray):
        memory, start = memory_of(value)
        return {
            "kind": "array",
            "dtype": value.dtype.name,
            "shape": list(value.shape),
            "strides": list(value.strides),
            "offset": start,
            "memory": base64.b64encode(zlib.compress(memory.tobytes())).decode(),
        }
    if isinstance(value, tuple):
        return {"kind": "tuple", "items": [*map(_encode, value)]}
    if not isinstance(value, partial):
        return value
    if value.func is pair:
        return {"kind": "pair"}
    if value.func is cuflash.BlockMask:
        return {"kind": "block mask", "block_size": list(value.keywords["block_size"])}
    if value.func is listed:
        keys, size = value.keywords["keys"], value.keywords["block_size"]
        return {"kind": "block indices", "keys": keys, "block_size": list(size)}
    numbers = {name: x for name, x in value.keywords.items() if name != "numpy"}
    return {"kind": "mod", "expression": _expression(value), "numbers": numbers}


def _decode(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    match value["kind"]:
        case "array":
            dtype = _one_of(_DTYPES, value["dtype"])
            memory = np.frombuffer(zlib.decompress(base64.b64decode(value["memory"])), np.uint8)
            shape, strides = value["shape"], value["strides"]
            return np.ndarray(shape, dtype, memory.copy(), value["offset"], strides)
        case "tuple":
            return tuple(map(_decode, value["items"]))
        case "pair":
            return partial(pair)
        case "block mask":
            return partial(cuflash.BlockMask, block_size=tuple(value["block_size"]))
        case "block indices":
            return partial(listed, keys=value["keys"], block_size=tuple(value["block_size"]))
        case "mod" if value["expression"] in _MODS:
            return partial(_MODS[value["expression"]], **value["numbers"])
    raise ValueError(f"cuflash {cuflash.__version__} does not know {value}")
