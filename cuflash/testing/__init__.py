"""Hard attention and matmul problems for Hypothesis, and assertions against float64.

docs/fuzzing.md shows their use, and docs/accuracy.md derives the tolerance.
"""

try:
    import hypothesis as _hypothesis  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "cuflash.testing needs Hypothesis: pip install hypothesis", name="hypothesis"
    ) from error

from cuflash.testing._assertions import assert_attention_close, assert_matmul_close
from cuflash.testing._findings import load_finding, replay
from cuflash.testing._problems import Problem, attention_problems, matmul_problems
from cuflash.testing._subjects import Declined

__all__ = [
    "Declined",
    "Problem",
    "assert_attention_close",
    "assert_matmul_close",
    "attention_problems",
    "load_finding",
    "matmul_problems",
    "replay",
]
