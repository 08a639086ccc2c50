"""The search: Hypothesis draws trials, climbs towards the largest error, and shrinks a failure."""

import contextlib
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st

from cuflash.testing._subjects import Declined, Trial, outcome_of

FEWEST_EXAMPLES = 30
"""A search of fewer is too short to be called clean."""

# A round is one run of Hypothesis, which draws at random for the first half of its examples, and
# then climbs. Most of those draws are slight edits of the one before, which the search skips.
_DRAWS = 200
_CLIMBS = 15
_SHRINK_SECONDS = 30
_SHRINK_TRIALS = 300

_SETTINGS = hypothesis.settings(
    max_examples=2 * _DRAWS,
    database=None,
    deadline=None,
    derandomize=False,
    phases=[Phase.generate, Phase.target, Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
    verbosity=Verbosity.quiet,
)


class Finding(NamedTuple):
    trial: Trial
    message: str

    @property
    def size(self) -> int:
        case = self.trial.case
        return math.prod(case.batch) * case.kv_heads * case.group * (case.queries + case.keys)


class Started(NamedTuple):
    """A trial is about to run."""

    trial: Trial
    is_example: bool  # or else it shrinks a finding
    after_declined: bool  # the one before turned out to be no example


class _Spent(BaseException):
    """Ends the search. Hypothesis would take an Exception for a failure."""


class _RoundOver(BaseException):
    """Ends a run of Hypothesis that has climbed for long enough."""


class _FailedError(Exception):
    """Tells Hypothesis to shrink."""


@dataclass
class Search:
    """Runs until the first finding has been shrunk, or either budget is spent.

    A declined trial is no example. The search gives up after as many of them as it wants examples.
    """

    most_examples: float = math.inf
    seconds: float = math.inf
    tell: Callable[[Started], None] = lambda started: None

    examples: Counter[str] = field(default_factory=Counter)  # by subject, up to the first failure
    declined: Counter[str] = field(default_factory=Counter)  # by reason
    worst: float = 0  # the largest error over its tolerance among those that passed
    finding: Finding | None = None

    def run(self, trials: st.SearchStrategy[Trial], seed: str) -> None:
        self._deadline = time.monotonic() + self.seconds
        self._shrinks, self._after_declined = 0, False
        self._passed: Trial | None = None
        drawn: list[tuple[int, str]] = []

        @_SETTINGS
        @hypothesis.given(trials)
        def attempt(trial: Trial) -> None:
            drawn.append((trial.case.seed, trial.case.values))
            if self.finding is not None:
                self._shrink(trial)
            elif len(drawn) > _DRAWS + _CLIMBS:
                raise _RoundOver
            elif len(drawn) > _DRAWS or drawn[-1] not in drawn[:-1]:
                self._explore(trial)

        rounds = itertools.count()
        with contextlib.suppress(_Spent):
            while self.finding is None:
                drawn.clear()
                with contextlib.suppress(_RoundOver, _FailedError, hypothesis.errors.Flaky):
                    hypothesis.seed(f"{seed} {next(rounds)}")(attempt)()

    def _explore(self, trial: Trial) -> None:
        if self.examples.total() >= self.most_examples or time.monotonic() > self._deadline:
            raise _Spent
        if self.declined.total() >= max(self.most_examples, FEWEST_EXAMPLES):
            raise _Spent
        outcome = self._outcome(trial, is_example=True)
        if isinstance(outcome, Declined):
            self.declined[str(outcome) or "no reason given"] += 1
            self._after_declined = True
            return
        self.examples[trial.subject.name] += 1
        if not isinstance(outcome, str):
            self.worst, self._passed = max(self.worst, outcome), trial
            hypothesis.target(outcome)
            return
        self._deadline = time.monotonic() + _SHRINK_SECONDS
        # After a CUDA fault every call fails, and shrinking would end at an innocent one.
        if self._passed is not None and isinstance(self._outcome(self._passed), str):
            self._shrinks = _SHRINK_TRIALS
        self._fail(trial, outcome)

    def _shrink(self, trial: Trial) -> None:
        self._shrinks += 1
        if self._shrinks > _SHRINK_TRIALS or time.monotonic() > self._deadline:
            raise _Spent
        if isinstance(outcome := self._outcome(trial), str):
            self._fail(trial, outcome)

    def _fail(self, trial: Trial, message: str) -> None:
        finding = Finding(trial, message)
        if self.finding is None or finding.size <= self.finding.size:
            self.finding = finding
        raise _FailedError

    def _outcome(self, trial: Trial, is_example: bool = False) -> float | str | Declined:
        self.tell(Started(trial, is_example, self._after_declined))
        self._after_declined = False
        return outcome_of(trial.check)


def samples(trials: st.SearchStrategy[Trial], count: int) -> list[Trial]:
    """The same few every time."""
    found: list[Trial] = []

    @hypothesis.seed(0)
    @hypothesis.settings(_SETTINGS, max_examples=count, phases=[Phase.generate])
    @hypothesis.given(trials)
    def keep(trial: Trial) -> None:
        found.append(trial)

    keep()
    return found
