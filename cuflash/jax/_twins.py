"""How a CPU program finds its mods' NumPy twins, which no custom call can hold.

The call has a token in each twin's place. The token is good for as long as its `Loan` lives, and
no other process has the same.
"""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

from cuflash._mods.twins import twins_of, with_twins

PROCESS = uuid.uuid4().hex

_loans: weakref.WeakValueDictionary[str, "Loan"] = weakref.WeakValueDictionary()


class Loan:
    def __init__(self, token: str, twin: Callable[..., Any]) -> None:
        self.twin = twin
        _loans[token] = self

    def __call__(self) -> None:
        """Never called, but XLA takes only what is callable as a host callback."""


def lend(options: Any, borrower: str) -> tuple[Any, list[Loan]]:
    """The options with tokens in place of twins, and the loans that `borrower` must keep."""
    twins = {name: twin for name, twin in twins_of(options).items() if callable(twin)}
    tokens = {name: f"{borrower}.{name}" for name in twins}
    return with_twins(options, tokens), [Loan(tokens[name], twin) for name, twin in twins.items()]


def redeem(options: Any) -> Any:
    """The inverse of `lend`. Raises `KeyError` for a token that has no loan."""
    return with_twins(
        options, {name: _loans[token].twin for name, token in twins_of(options).items()}
    )
