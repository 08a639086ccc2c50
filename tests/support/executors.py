"""What the tests put in the place of `executor.run`, through which every operation goes."""

from unittest import mock

import numpy as np

from cuflash._core.arrays import ArraySpec
from cuflash._core.plan import DEFAULT_POLICY
from cuflash._cuda import executor
from cuflash._cuda.arrays import is_cupy, upload
from cuflash._cuda.executor import NO_WORDS
from cuflash.testing._cases import poisoned
from tests.support import emulator

_RUN = executor.run


def executing(run):
    return mock.patch.object(executor, "run", run)


def changed(change):
    """Calls go on to the present executor as `change(operation, problem, arrays)` gives them."""
    run = executor.run
    return executing(lambda *call: run(*change(*call[:3]), *call[3:]))


def with_results_of_nan():
    def run(operation, problem, given, wanted, words=NO_WORDS):
        results = {name: poisoned(*problem.spec(name)) for name in wanted}
        return _RUN(operation, problem, given | results, (), words)

    return executing(run)


def planning(device, use, policy=DEFAULT_POLICY, new=np.empty):
    """Calls on NumPy arrays do nothing but `use(plan, arrays, words)`, with the device's plan."""

    def run(operation, problem, given, wanted, words=NO_WORDS):
        arrays = given | {name: new(*problem.spec(name)) for name in wanted}
        use(operation.plan(problem, emulator.views(arrays), device, (), policy), arrays, words)
        return arrays

    return executing(run)


def emulating(device):
    def emulate(plan, arrays, words):
        emulator.run(plan, arrays, words=words)

    return planning(device, emulate, new=poisoned)


def plans_of(function, device, policy=DEFAULT_POLICY):
    """The plans of all that `function()` calls, none of which is run."""
    found = []
    with planning(device, lambda plan, arrays, words: found.append(plan), policy):
        function()
    return found


def with_operands(**arrays):
    """Attention gets operands that only cuflash.jax passes."""
    more = tuple((name, ArraySpec(x.shape, x.dtype)) for name, x in arrays.items())

    def change(operation, problem, given):
        beside = given["q"]
        own = {name: upload(x, beside) if is_cupy(beside) else x for name, x in arrays.items()}
        return operation, problem._replace(operands=problem.operands + more), given | own

    return changed(change)
