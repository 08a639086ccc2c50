"""The fuzzer's check of `append_kv` and `rope`."""

from unittest import mock

import numpy as np
import pytest

import cuflash
from cuflash._cache import append
from cuflash.testing._caches import check_caches
from cuflash.testing._cases import Case
from cuflash.testing._fuzz import samples
from cuflash.testing._problems import attention_problems
from cuflash.testing._subjects import Backend, check
from tests.support.backends import EMULATED_PORTABLE, NUMPY, on

STEP = Case("float32", (2,), 3, 9, given=(), options={"kv_lengths": [9, 4]})


@on(NUMPY, EMULATED_PORTABLE)
def test_drawn_cases_pass(backend):
    options = ["kv_lengths", "cu_seqlens"]
    problems = attention_problems(options=options, dtypes=["bfloat16"], gradients=False)
    cases = samples(problems.filter(lambda x: "kv_lengths" in {*x.options, *x.operands}), 12)
    assert cases
    put, checks = (None, append.check_lengths) if backend is NUMPY else (np.asarray, mock.DEFAULT)
    for case in cases:
        with mock.patch.object(append, "check_lengths", checks):
            backend._call(lambda x, case=case: check_caches(x, case.options, put), case.arrays())


@pytest.mark.parametrize(
    ("name", "change"),
    [("rope", {"interleaved": False, "frequencies": [1.0]}), ("append_kv", {"kv_lengths": 9})],
)
def test_the_fuzzer_finds_a_fault(monkeypatch, name, change):
    real = getattr(cuflash, name)
    monkeypatch.setattr(cuflash, name, lambda *arrays, **given: real(*arrays, **given | change))
    with pytest.raises(AssertionError, match=name):
        check(Backend("numpy"), STEP)
