"""How a CPU program finds its mods' NumPy twins, which no custom call can hold.

The call has a token in each twin's place. The token is good for as long as its `Loan` lives, and
no other process has the same.
"""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

MODS = ("score_mod", "mask_mod")
PROCESS = uuid.uuid4().hex

_loans: weakref.WeakValueDictionary[str, "Loan"] = weakref.WeakValueDictionary()


class Loan:
    def __init__(self, token: str, twin: Callable[..., Any]) -> None:
        self.twin = twin
        _loans[token] = self

    def __call__(self) -> None:
        """Never called, but XLA takes only what is callable as a host callback."""


def has_twins(options: Any) -> bool:
    return any(map(callable, _twins(options).values()))


def lend(options: Any, borrower: str) -> tuple[Any, list[Loan]]:
    """The options with tokens in place of twins, and the loans that `borrower` must keep."""
    twins = {name: twin for name, twin in _twins(options).items() if callable(twin)}
    tokens = {name: f"{borrower}.{name}" for name in twins}
    return _with(options, tokens), [Loan(tokens[name], twin) for name, twin in twins.items()]


def redeem(options: Any) -> Any:
    """The inverse of `lend`. Raises `KeyError` for a token that has no loan."""
    return _with(options, {name: _loans[token].twin for name, token in _twins(options).items()})


def _twins(options: Any) -> dict[str, Any]:
    mods = {name: getattr(options, name, None) for name in MODS}
    return {name: mod.twin for name, mod in mods.items() if mod and mod.twin is not None}


def _with(options: Any, twins: dict[str, Any]) -> Any:
    mods = {name: getattr(options, name)._replace(twin=twin) for name, twin in twins.items()}
    return options._replace(**mods)
