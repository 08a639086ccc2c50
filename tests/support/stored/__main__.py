"""Writes each program as `jax.export` does for a CPU, and its custom calls' text for an H100."""

import json
import sys
from pathlib import Path
from unittest import mock

import jax

from cuflash.jax import _primitive
from tests.support.jax_calls import H100, attributes
from tests.support.stored import ATTENTION, MATMUL, product_and_gradients

folder, texts = Path(sys.argv[1]), {}
folder.mkdir()
jax.config.update("jax_traceback_in_locations_limit", 0)  # no paths in the files
allow = [jax.export.DisabledSafetyCheck.custom_call("cuflash")]
programs = {name: (program.run, program.arrays) for name, program in ATTENTION.items()}
for name, (function, arrays) in (programs | {"matmul": (product_and_gradients, MATMUL)}).items():
    if name != "mods":  # on a CPU, it would call a function of this process
        export = jax.export.export(jax.jit(function), platforms=["cpu"], disabled_checks=allow)
        (folder / f"{name}.cpu").write_bytes(export(arrays).serialize())
    with mock.patch.object(_primitive, "find_device", return_value=H100):
        lowered = jax.jit(function).trace(arrays).lower(lowering_platforms=("cuda",))
    texts[name] = attributes(lowered)
(folder / "h100.json").write_text(json.dumps(texts, indent=1) + "\n")
