"""The schema against what is written by hand beside it: signatures, kernels and gradients."""

import dataclasses
import inspect
import re

import numpy as np
import pytest

import cuflash
from cuflash._attention.problem import describe_all
from cuflash._attention.schema import (
    DEFAULTS,
    KEYWORDS,
    OPERANDS,
    OPTIONS,
    ROWS,
    USUAL_WRT,
    Options,
)
from cuflash._core.arrays import ArraySpec
from cuflash._cuda.source import read_source
from tests.support import ROOT

NOT_OPTIONS = {
    "q",
    "k",
    "v",
    "return_lse",
    "return_max",
    "out",
    "wrt",
    "device",
    "forward_mode",
    "derivatives",
}


def functions():
    yield from (cuflash.attention, cuflash.attention_vjp, cuflash.explain)
    yield pytest.importorskip("cuflash.jax").attention


def test_every_signature_has_the_schemas_keywords_and_defaults():
    declared = dict.fromkeys(KEYWORDS) | DEFAULTS | {"window": None}
    del declared["block_size"], declared["key_blocks"]  # `block_mask` brings them
    for function in functions():
        parameters = inspect.signature(function).parameters.values()
        assert {x.name: x.default for x in parameters if x.name not in NOT_OPTIONS} == declared


def test_the_kernels_declare_every_flag_and_field():
    words = set(re.findall(r"\w+", read_source("attention/common/problem.cuh")))
    rows = [row for row in OPERANDS if row.name != "page_table"]  # only sources read that
    named = {name for row in rows for name in (row.flag, row.element, row.field or row.name)}
    assert (named | {option.flag for option in OPTIONS.values()}) - words == {None}


def test_the_kernels_know_every_flag_that_changes_a_score():
    text = read_source("attention/features/logits.cuh")
    flags = re.search(r"kChangesScores = (.*?);", text, re.DOTALL)[1].replace("||", " ").split()
    assert {*flags} == {x.flag for x in (*OPERANDS, *OPTIONS.values()) if x.kind == "logit"}


def test_gradients_has_a_field_for_each_inputs_gradient():
    declared = {ROWS[name].gradient for name in (*"qkv", *USUAL_WRT)}
    assert {field.name for field in dataclasses.fields(cuflash.Gradients)} == declared


@pytest.mark.parametrize("name", ["descale_k", "dmask", "ddq"])
def test_an_undeclared_name_raises(name):
    specs = dict.fromkeys("qkv", ArraySpec((4, 1, 8), np.dtype(np.float16)))
    with pytest.raises(KeyError, match=name):
        describe_all(specs, Options()).spec(name)
    with pytest.raises(KeyError, match=name):
        describe_all(specs | {name: specs["q"]}, Options())


@pytest.mark.parametrize("word", ["(?i)alibi", r"\bk_scale", r"\bv_scale"])
def test_an_array_option_touches_few_files(word):
    """`append_kv` is another operation, with scales of its own."""
    files = [*ROOT.glob("cuflash/**/*.py"), *ROOT.glob("kernels_cu/**/*.cu*")]
    product = (x for x in files if not {"testing", "reference", "bench", "_cache"} & {*x.parts})
    assert 0 < sum(bool(re.search(word, file.read_text())) for file in product) <= 6
