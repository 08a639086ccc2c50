"""One job's share of a search, and running several jobs, each in a process of its own."""

import contextlib
import math
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, cast

from hypothesis import strategies as st

from cuflash._cuda.compile import load_all
from cuflash._cuda.device import find_device
from cuflash.testing._fuzz import Finding, Search, Started, samples
from cuflash.testing._palette import KernelVariant, kernel_variant
from cuflash.testing._subjects import Backend, Target, Trial, backend_trials, target_trials

_WARM_UP_SAMPLES = 8
_SILENT_SECONDS = 120  # a trial that takes longer is taken to hang
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass
class Result:
    examples: Counter[str] = field(default_factory=Counter)  # by subject
    declined: Counter[str] = field(default_factory=Counter)  # by reason
    seconds: float = 0
    worst: float = 0
    finding: Finding | None = None
    failure: str | None = None  # what went wrong outside any trial


class Job(NamedTuple):
    """It fuzzes `target` or, without one, `variants` kernel variants of each of `backends`."""

    seed: int
    dtypes: Sequence[str]
    number: int = 0
    examples: float = math.inf
    seconds: float = math.inf
    backends: Sequence[Backend] = ()
    variants: int = 1
    target: Target | None = None
    shapes: Mapping[str, Any] = {}  # those that the target takes, as for `attention_problems`
    precision: str = "default"

    def palette(self) -> Iterator[tuple[Backend, KernelVariant]]:
        """Each job takes the next few of the seed's series, so the jobs cover different ones."""
        for index, backend in enumerate(self.backends):
            dtypes = [dtype for dtype in backend.dtypes if dtype in self.dtypes]
            first = self.seed + self.number * self.variants + 4 * index  # 4: out of step in kind
            for number in range(first, first + self.variants):
                series, eight_bits = f"{self.seed} {backend.name}", backend.name != "portable"
                yield backend, kernel_variant(series, number, dtypes, eight_bits)

    def run(self, tell: Callable[[Started], None]) -> Result:
        if self.target:
            trials = target_trials(
                self.target, {"dtypes": self.dtypes, **self.shapes}, self.precision
            )
        else:
            palette = [(backend, backend_trials(backend, each)) for backend, each in self.palette()]
            _compile([(backend, each) for backend, each in palette if backend.name != "numpy"])
            trials = st.one_of([each for _, each in palette])
        start, search = time.monotonic(), Search(self.examples, self.seconds, tell)
        search.run(trials, f"{self.seed} job {self.number}" if self.number else str(self.seed))
        seconds = time.monotonic() - start
        return Result(search.examples, search.declined, seconds, search.worst, search.finding)


def _compile(palette: Sequence[tuple[Backend, st.SearchStrategy[Trial]]]) -> None:
    """Compiles side by side, and launches nothing. What is wrong is left for the search to find."""
    kernels = set()
    for backend, trials in palette:
        for trial in samples(trials, _WARM_UP_SAMPLES):
            with contextlib.suppress(Exception):
                kernels |= backend.kernels(trial.case, find_device())
    with contextlib.suppress(Exception):
        load_all(kernels, 0)


@dataclass
class _Worker:
    """The parent's view of a job. Until the job's own result comes, `result` is what it knows."""

    process: BaseProcess
    result: Result = field(default_factory=Result)
    trial: Trial | None = None
    deadline: float = math.inf

    def blame(self, message: str) -> None:
        if self.trial is None:
            self.result.failure = f"{message}, before its first example"
        else:
            self.result.finding = Finding(self.trial, message)


def run_in_processes(jobs: Sequence[Job], tell: Callable[[Started], None]) -> list[Result]:
    """A job that dies or hangs has found the trial that it was running. The others go on."""
    context = multiprocessing.get_context("spawn")  # a CUDA context does not survive a fork
    for name in _THREAD_LIMITS:
        os.environ.setdefault(name, "1")
    workers: dict[Connection, _Worker] = {}
    try:
        for job in jobs:
            receiver, sender = context.Pipe(duplex=False)
            with sender:
                process = context.Process(target=_work, args=(job, sender))
                process.start()
            workers[receiver] = _Worker(process)
        while running := [receiver for receiver in workers if not receiver.closed]:
            ready = cast(list[Connection], wait(running, timeout=1))
            for receiver in running:
                if receiver in ready:
                    _receive(receiver, workers[receiver], tell)
                elif time.monotonic() > workers[receiver].deadline:
                    workers[receiver].blame(f"gave no result in {_SILENT_SECONDS} s")
                    workers[receiver].process.kill()
                    receiver.close()
    finally:
        for worker in workers.values():
            worker.process.kill()
            worker.process.join()
    return [worker.result for worker in workers.values()]


def _receive(receiver: Connection, worker: _Worker, tell: Callable[[Started], None]) -> None:
    try:
        news = receiver.recv()
    except (EOFError, OSError):
        worker.process.join(_SILENT_SECONDS)
        worker.blame(f"ended its process with status {worker.process.exitcode}")
        receiver.close()
        return
    if isinstance(news, Result):
        worker.result = news
        receiver.close()
    else:
        worker.trial, worker.deadline = news.trial, time.monotonic() + _SILENT_SECONDS
        worker.result.examples[news.trial.subject.name] += news.is_example - news.after_declined
        tell(news)


def _work(job: Job, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the jobs
    with contextlib.redirect_stdout(sys.stderr):
        sender.send(job.run(sender.send))
