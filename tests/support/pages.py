"""Checks of calls on the inputs that `inputs.paged` and `inputs.packed` give."""

import numpy as np

from cuflash.testing import _tolerance as tolerance


def check(backend, arrays, plain, **options):
    tolerance.assert_close(backend.run(arrays, **options), tolerance.expect(**plain, **options))


def check_packed(backend, arrays, plain, **options):
    starts = arrays["cu_seqlens"]
    real = np.arange(plain["q"].shape[1]) < np.c_[plain["q_lengths"]]
    results = backend.run(arrays, **options)
    expected = {
        name: tolerance.Expected(value[real], error[real])
        for name, (value, error) in tolerance.expect(**plain, **options).items()
    }
    tolerance.assert_close({n: x[starts[0] : starts[-1]] for n, x in results.items()}, expected)
    for name, blank in (("out", 0), ("lse", -np.inf)):
        assert np.all(np.delete(results[name], slice(starts[0], starts[-1]), 0) == blank)
