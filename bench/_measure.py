"""Compiles every contender of some cases, checks its results, and times those that are right."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from cuflash.bench._cases import PEERS, Case, NotRunError, Run, once
from cuflash.bench._check import WrongResultError, verify
from cuflash.bench._report import Record
from cuflash.bench._timing import race, race_on_device


def measure(xp: Any, cases: Sequence[Case], skip: Sequence[str] = ()) -> Iterator[Record]:
    """A record for each case. `xp` is the library of their arrays: CuPy or NumPy."""

    def wait(result: Any) -> None:
        if jax := sys.modules.get("jax"):
            jax.block_until_ready(result)
        if xp is not np:
            xp.cuda.get_current_stream().synchronize()

    def prepare(name: str, start: Callable[[], Run]) -> None:
        run = start()
        if name not in PEERS:  # cuflash's kernels compile when they first run
            wait(run.call())

    def kept(case: Case) -> Case:
        field = {name: once(start) for name, start in case.contenders.items() if name not in skip}
        return case._replace(contenders=field, samples=once(case.samples))

    cases = list(map(kept, cases))
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # what fails here fails again in `_qualify`
        for case in cases:
            for entry in case.contenders.items():
                pool.submit(prepare, *entry)
            pool.submit(case.samples)

    for case in cases:
        results = {name: _qualify(case, start) for name, start in case.contenders.items()}
        right = [name for name, result in results.items() if result["status"] == "ok"]
        calls = {name: case.contenders[name]().call for name in right}
        try:
            on_device = case.timer == "device" and xp is not np
            times = race_on_device(calls) if on_device else race(calls, wait)
        except Exception as failure:
            results |= dict.fromkeys(right, _excuse(failure))
        else:
            for name, seconds in times.items():
                results[name] |= {"seconds": seconds, "tflops": case.flops / seconds / 1e12}
        yield {
            "label": case.label,
            "case": dict(case.facts),
            "pass": case.direction,
            "flops": case.flops,
            "bytes": case.traffic,
            "timer": case.timer,
            "results": results,
        }


def _qualify(case: Case, start: Callable[[], Run]) -> Record:
    """What is known of a contender before it is timed."""
    try:
        run = start()
        error = verify(run.results(), case.samples(), min(case.limit, run.limit))
    except Exception as failure:  # one can fail in any way, and the others must still run
        return _excuse(failure)
    return {"status": "ok", "error": error, **run.facts}


def _excuse(failure: Exception) -> Record:
    if isinstance(failure, NotRunError | WrongResultError):
        status = "not run" if isinstance(failure, NotRunError) else "wrong"
        return {"status": status, "reason": str(failure)}
    is_full = isinstance(failure, MemoryError) or "RESOURCE_EXHAUSTED" in str(failure)
    reason = f"{type(failure).__name__}: {failure}".partition("\n")[0]
    return {"status": "out of memory" if is_full else "failed", "reason": reason}
