"""Plans for calls at the edge of what a GPU can number or hold."""

import numpy as np
import pytest

import cuflash
from cuflash._attention.api import check_arguments
from cuflash._attention.operations import FORWARD
from cuflash._core.datasheets import named_device
from cuflash._core.view import Pointer, View
from cuflash._cuda.device import import_cupy
from cuflash._softmax.api import SOFTMAX
from cuflash._softmax.planner import Problem


def _explained(q_shape, k_shape, **options):
    """Plans for arrays that are far too large to allocate."""
    q, k = (
        np.lib.stride_tricks.as_strided(
            np.empty(8, np.float16), shape, View.contiguous(Pointer(""), shape, 2).strides
        )
        for shape in (q_shape, k_shape)
    )
    return cuflash.explain(q, k, k, device="H100", **options)


def test_keys_count_once_however_many_query_heads_share_them():
    assert _explained((128, 1, 128, 128), (128, 131072, 1, 128)).backend == "hopper"


def test_a_call_with_too_many_blocks_is_refused():
    shape, bias = (2**20, 2, 64), np.broadcast_to(np.float32(0), (2**20, 2**20))
    with pytest.raises(ValueError, match="split the call"):
        _explained(shape, shape, bias=bias, deterministic=True)


def test_many_short_sequences_do_not_take_a_tile_of_sums_each():
    shape = (4 * 65536, 32, 128)
    explanation = _explained(shape, shape, cu_seqlens=np.arange(0, shape[0] + 1, 4))
    assert explanation._passes[-1].plan.scratch_bytes < 2 * 2 * np.prod(shape)


def test_the_limit_on_rows_is_the_stated_one():
    """Short sequences count as they are, not in whole slabs."""
    q = np.broadcast_to(np.empty(8, np.float16), (2**28, 1, 1, 8))
    problem = check_arguments({"q": q, "k": q, "v": q}).problem
    views = {n: View.contiguous(Pointer(n), q.shape, 2) for n in ("q", "k", "v", "out")}
    assert FORWARD.plan(problem, views, named_device("H100")).steps[-1].blocks == 2**28
    with pytest.raises(ValueError, match=r"2,147,483,648 over all .* fewer than 2\^30 and 2\^31"):
        _explained((2**28, 8, 1, 8), (2**28, 1, 1, 8))


@pytest.mark.gpu
def test_a_batch_of_2_to_the_28_single_tokens():
    cupy = import_cupy()
    v = (cupy.arange(2**28, dtype=np.int32) % 2039).astype(np.float16)
    v = cupy.broadcast_to(v[:, None, None, None], (2**28, 1, 1, 8)).copy()
    assert (cuflash.attention(v, v, v) == v).all()
    del v
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("multiprocessors", [1, 2, 7, 8])
@pytest.mark.parametrize(("shape", "axis"), [((3, 120000), 1), ((2000, 64), 0)])
def test_a_softmax_cluster_fits_a_small_partition(multiprocessors, shape, axis):
    device = named_device("H100")._replace(multiprocessors=multiprocessors)
    views = {name: View.contiguous(Pointer(name), shape, 2) for name in ("x", "out")}
    (kernel,) = SOFTMAX.plan(Problem(axis, shape, np.dtype(np.float16)), views, device).kernels
    assert kernel.cluster <= multiprocessors
    assert kernel.cluster == 8 or multiprocessors < 8
