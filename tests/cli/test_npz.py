"""The files that people give to `cuflash demo`: each is understood, or refused by name."""

import pickle
import re
import zipfile

import ml_dtypes
import numpy as np
import pytest

from cuflash._cli import npz
from cuflash._cli.terminal import UsageError

NAMES = ("q", "k", "v", "dout")


def sample(shape=(2, 130, 4, 8), dtype=np.float16):
    """Small integers, which every dtype holds exactly."""
    random = np.random.default_rng(0)
    return {name: random.integers(-4, 5, shape).astype(dtype) for name in NAMES}


def each(change, arrays=None):
    return {name: change(array) for name, array in (arrays or sample()).items()}


def renamed(*keys):
    return dict(zip(keys, sample().values(), strict=True))


def heads_first(array):
    return array.swapaxes(-3, -2)


@pytest.fixture
def read(tmp_path):
    def save_and_read(arrays, **options):
        np.savez(tmp_path / "data.npz", **arrays)
        return npz.read(tmp_path / "data.npz", **options)

    return save_and_read


UNDERSTOOD = {
    "plain": (sample(), "float16", ""),
    "upper case": (renamed("Q", "K", "V", "dO"), "float16", "Q as q"),
    "words": (renamed("query", "Key", "value_states", "grad_output"), "float16", "Key as k"),
    "more keys": (sample() | {"mask": np.ones(3), "info": {"a": 1}}, "float16", "use mask, info"),
    "float64": (sample(dtype=np.float64), "float32", "float64 to float32"),
    "integers": (sample(dtype=np.int64), "float32", "int64 to float32"),
    "mixed": (sample() | {"v": sample(dtype=np.float32)["v"]}, "float32", "float16 and float32"),
    "wider dout": (sample() | {"dout": sample(dtype=np.float64)["dout"]}, "float16", ""),
    "big-endian": (sample(dtype=">f4"), "float32", ""),
    "bfloat16": (sample(dtype=ml_dtypes.bfloat16), "bfloat16", "as bfloat16"),
    "Fortran order": (each(np.asfortranarray), "float16", ""),
    "Fortran bfloat16": (
        each(np.asfortranarray, sample(dtype=ml_dtypes.bfloat16)),
        "bfloat16",
        "as bfloat16",
    ),
    "rank 5": (each(lambda array: array[:, None]), "float16", ""),
    "heads first": (each(heads_first), "float16", "(..., H, T, D)"),
}


@pytest.mark.parametrize(("stored", "dtype", "note"), UNDERSTOOD.values(), ids=UNDERSTOOD)
def test_understands(read, stored, dtype, note):
    arrays, notes = read(stored)
    for name, expected in sample(dtype=dtype).items():
        assert arrays[name].flags.c_contiguous
        np.testing.assert_array_equal(arrays[name], expected, strict=True)
    assert note in "\n".join(notes)
    assert bool(notes) == bool(note)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((130, 8), (1, 130, 1, 8)), ((130, 4, 8), (1, 130, 4, 8)), ((4, 130, 8), (1, 130, 4, 8))],
)
def test_understands_fewer_axes(read, shape, expected):
    assert read(sample(shape)).arrays["q"].shape == expected


def test_finds_the_layout_in_which_the_shapes_fit(read):
    q, k = np.ones((1, 8, 3, 4)), np.ones((1, 2, 5, 4))  # 3 heads are no multiple of 5
    assert read({"q": q, "k": k, "v": k}).arrays["q"].shape == (1, 3, 8, 4)


@pytest.mark.parametrize(("layout", "shape"), [("bthd", (1, 12, 20, 8)), ("bhtd", (1, 20, 12, 8))])
def test_takes_the_layout_and_dtype_it_is_told(read, layout, shape):
    q = read(sample((1, 12, 20, 8)), layout=layout, dtype="bfloat16").arrays["q"]
    assert (q.shape, q.dtype) == (shape, ml_dtypes.bfloat16)


def test_makes_up_a_dout_shaped_like_the_output(read):
    q, k, v, _ = each(heads_first).values()
    arrays, notes = read({"q": q, "k": k, "v": v[..., :5]})
    assert (arrays["dout"].shape, arrays["dout"].dtype) == ((2, 130, 4, 5), np.float16)
    assert "no dout" in notes[0]


REFUSED = {
    "no arrays": ({}, "no array is named q or k or v (found: none)"),
    "no v": (renamed("q", "k", "w", "dout"), "named v (found: q, k, w, dout)"),
    "unnamed": (renamed("arr_0", "arr_1", "arr_2", "arr_3"), "savez(FILE, q=q, k=k, v=v)"),
    "two of q": (sample() | {"Query": np.ones(1)}, "q, Query could each be q"),
    "objects": (sample() | {"k": np.array([{}])}, "k holds pickled Python objects"),
    "bits": (sample(dtype=np.uint16), "q has dtype uint16, which could be numbers or the bits"),
    "complex": (sample(dtype=np.complex64), "q has dtype complex64"),
    "text": (sample(dtype=str), "q has dtype <U"),
    "NaN": (sample() | {"v": np.array([[np.nan, 1.0]])}, "v holds 1 NaN"),
    "too large": (
        sample() | {"dout": np.array([[1e6]])},
        "dout holds values too large for float16",
    ),
    "rank 1": (sample((8,)), "q has shape (8,)"),
    "empty": (sample((2, 0, 4, 8)), "q has shape (2, 0, 4, 8)"),
    "ranks differ": (sample() | {"k": sample()["k"][0]}, "same number of axes"),
    "heads not split": (sample((2, 10, 768)), "q has head dim 768"),
    "short v": (sample() | {"v": sample()["v"][:, :9]}, "v has (S, Hkv) = (9, 4)"),
    "short dout": (sample() | {"dout": sample()["dout"][:1]}, "dout has shape (1, 130, 4, 8)"),
    "either layout": (sample((1, 12, 20, 8)), "or 12 heads of 20 tokens (--layout bhtd)"),
}


@pytest.mark.parametrize(("stored", "words"), REFUSED.values(), ids=REFUSED)
def test_refuses(read, stored, words):
    with pytest.raises(UsageError, match=rf"data\.npz: .*{re.escape(words)}"):
        read(stored)


def zipped(file, member):
    with zipfile.ZipFile(file, "w") as archive:
        for name in (member, "k.npy", "v.npy"):
            archive.writestr(name, "1,2,3")


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda file: None, "an empty file"),
        (lambda file: np.save(file, np.ones(3)), r"a \.npy file"),
        (lambda file: pickle.dump(sample(), file), "a pickle"),
        (lambda file: file.write(b"q,k,v\n1,2,3\n"), r"not a \.npz file"),
        (lambda file: zipped(file, "archive/data.pkl"), "a pickled checkpoint"),
        (lambda file: zipped(file, "q.npy"), "q is not a NumPy array"),
    ],
)
def test_names_other_kinds_of_file(tmp_path, write, words):
    with (tmp_path / "data").open("wb") as file:
        write(file)
    with pytest.raises(UsageError, match=words):
        npz.read(tmp_path / "data")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_is_never_misread(tmp_path, save):
    path, arrays = tmp_path / "data.npz", sample((1, 4, 1, 2))
    save(path, **arrays)
    whole = path.read_bytes()
    for at in range(0, len(whole), 5):
        path.write_bytes(whole[:at])
        with pytest.raises(UsageError):
            npz.read(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            result = npz.read(path).arrays
        except UsageError:
            continue
        assert all(np.array_equal(result[name], arrays[name]) for name in "qkv")
