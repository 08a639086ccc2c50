"""`cuflash fuzz`."""

import argparse
import contextlib
import math
import os
import re
import secrets
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from rich.console import Console

from cuflash._cli.terminal import INCONCLUSIVE, UsageError, facts, progress_bar, require, writing
from cuflash._core.formats import Precision
from cuflash._core.plan import Device
from cuflash._cuda.device import UnavailableError, find_device

if TYPE_CHECKING:
    from cuflash.testing._fuzz import Finding, Started
    from cuflash.testing._jobs import Job
    from cuflash.testing._subjects import Target

SUMMARY = "Search for inputs on which cuflash, or any attention function, strays from float64."

_SCHEMA = 1
_EXAMPLES = 200
_VARIANTS = 8
_FILES = {"save": Path("cuflash_finding.json"), "script": Path("cuflash_finding.py")}
_REASONS = 5  # the commonest are reported
_STATE_SHAPES = "state the calls that it takes, with the flags in `cuflash fuzz --help`"
_BACKENDS = ("numpy", "portable", "hopper")
_DTYPES = ("float32", "float16", "bfloat16")

# Each is the keyword of `attention_problems` that its flag spells, unless `dest` names another.
_SHAPES: dict[str, dict[str, Any]] = {
    "--equal-lengths": {"action": "store_const", "const": True, "help": "T = S"},
    "--equal-heads": {"action": "store_const", "const": True, "help": "H = Hkv: no grouped heads"},
    "--equal-dims": {"action": "store_const", "const": True, "help": "D = Dv"},
    "--block-indices": {"action": "store_const", "const": True, "help": "block masks as lists"},
    "--length-multiple": {
        "type": int,
        "nargs": "+",
        "metavar": "N",
        "help": "N divides T and S; two numbers are for T and for S",
    },
    "--max-length": {
        "type": int,
        "nargs": "+",
        "metavar": "N",
        "help": "one number or two; default: 300, or three multiples",
    },
    "--head-dim": {
        "dest": "head_dims",
        "action": "append",
        "type": int,
        "metavar": "D",
        "help": "repeatable; default: 8 to 128",
    },
    "--value-dim": {
        "dest": "value_dims",
        "action": "append",
        "type": int,
        "metavar": "DV",
        "help": "repeatable; default: D, and sometimes 48 without --head-dim",
    },
    "--batch-rank": {"type": int, "metavar": "N", "help": "0, 1 or 2 batch axes; default: 1"},
    "--always": {
        "action": "append",
        "metavar": "OPTION",
        "help": "in every call, as causal or cu_seqlens may have to be; repeatable",
    },
}
_FLAGS = {spec.get("dest", flag[2:].replace("-", "_")): flag for flag, spec in _SHAPES.items()}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", metavar="MODULE:FUNCTION", help="any f(q, k, v, ...); default: cuflash")
    add(
        "--examples", type=int, metavar="N", help=f"default: {_EXAMPLES}, unless --seconds is given"
    )
    add("--seconds", type=float, metavar="X", help="a time budget for the search")
    add("--seed", type=int, metavar="S", help="default: a new one, which the report gives")
    add("--jobs", type=int, default=1, metavar="N", help="processes that search side by side")
    add("--dtype", action="append", choices=_DTYPES, help="repeatable; default: all")
    add = parser.add_argument_group(
        "where a finding goes", f"With neither, to both {' and '.join(map(str, _FILES.values()))}."
    ).add_argument
    add("--save", type=Path, metavar="FILE", help="as JSON, for `cuflash replay`")
    add("--script", type=Path, metavar="FILE", help="as a Python script that holds the same data")
    add = parser.add_argument_group("without --target").add_argument
    add("--backend", action="append", choices=_BACKENDS, help="repeatable; default: all that run")
    add(
        "--variants",
        type=int,
        metavar="N",
        help=f"kernel variants for each backend and job; default: {_VARIANTS} / jobs, at least 2",
    )
    add = parser.add_argument_group("with --target").add_argument
    add("--arrays", choices=("numpy", "cupy", "jax"), help="default: numpy; jax checks gradients")
    add(
        "--precision",
        choices=get_args(Precision),
        help="the level whose tolerance the target is held to; default: default",
    )
    add = parser.add_argument_group("the calls that the target takes").add_argument
    for flag, spec in _SHAPES.items():
        add(flag, **spec)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    _check(arguments)
    files = _files(arguments)
    from cuflash.testing._jobs import run_in_processes

    seed = secrets.randbelow(10**6) if arguments.seed is None else arguments.seed
    examples = arguments.examples or (None if arguments.seconds else _EXAMPLES)
    # What a target prints must not mix with the report.
    with contextlib.redirect_stdout(sys.stderr), progress_bar() as progress:
        task = progress.add_task("preparing", total=examples)

        def tell(started: "Started") -> None:
            doing = "fuzzing" if started.is_example else "shrinking"
            advance = started.is_example - started.after_declined
            progress.update(task, description=doing, advance=advance)

        subject, job = (_for_target if arguments.target else _for_cuflash)(arguments, seed)
        jobs = _share(job, arguments.jobs, examples, arguments.seconds)
        results = run_in_processes(jobs, tell) if arguments.jobs > 1 else [jobs[0].run(tell)]
    counts = sum((result.examples for result in results), Counter[str]())
    found = sorted((each.finding for each in results if each.finding), key=lambda each: each.size)
    findings = [_write(each, files, index) for index, each in enumerate(found)]
    failures = [f"found a fault; {_how_to_replay(each)}" for each in findings]
    failures += [f"a job {result.failure}" for result in results if result.failure]
    declined = sum((result.declined for result in results), Counter[str]())
    doubt = None if failures else _doubt(counts.total(), declined.total())
    # A run that `--examples` or `--seconds` kept short has not gone wrong.
    as_asked = max(declined.total(), 1) <= counts.total()
    return {
        "schema": _SCHEMA,
        "verdict": "failed" if failures else INCONCLUSIVE if doubt else "clean",
        "doubt": doubt,
        **subject,
        "variants": [f"{one.name} {variant}" for job in jobs for one, variant in job.palette()],
        "seed": seed,
        "jobs": len(jobs),
        "examples": counts.total(),
        "examples_of": {name: counts[name] for name in subject["fuzzed"]},
        "declined": declined.total(),
        "declined_because": dict(declined.most_common(_REASONS)),
        "seconds": max(result.seconds for result in results),
        "worst": max(result.worst for result in results),
        "finding": findings[0] if findings else None,
        "findings": findings,
        "failures": [f"{INCONCLUSIVE}: {doubt}"] if doubt and not as_asked else failures,
    }


def _doubt(examples: int, declined: int) -> str | None:
    """Why a search that found nothing does not show that there is nothing to find."""
    from cuflash.testing._fuzz import FEWEST_EXAMPLES

    if declined > examples:
        return f"the target declined {declined} of {declined + examples} inputs; {_STATE_SHAPES}"
    if examples < FEWEST_EXAMPLES:
        return f"only {examples} example(s) ran, of {FEWEST_EXAMPLES} needed; raise the budget"
    return None


def _share(job: "Job", count: int, examples: int | None, seconds: float | None) -> "list[Job]":
    shares = [(examples + i) // count if examples else math.inf for i in range(count)]
    return [
        job._replace(number=number, examples=share, seconds=seconds or math.inf)
        for number, share in enumerate(filter(None, shares))
    ]


def _numbered(path: Path, index: int) -> Path:
    return path.with_stem(f"{path.stem}_{index + 1}") if index else path


def _write(finding: "Finding", files: Mapping[str, Path], index: int) -> dict[str, Any]:
    from cuflash.testing._findings import as_json, as_script

    written: dict[str, Any] = {**dict.fromkeys(_FILES), "unsaved": []}
    for name, first in files.items():
        path, text = _numbered(first, index), as_json if name == "save" else as_script
        try:
            with writing(path):
                path.write_text(text(finding), encoding="utf-8")
            written[name] = str(path)
        except UsageError as error:  # the report still gives the finding, and its seed
            written["unsaved"].append(str(error))
    case = finding.trial.case
    return {
        "in": finding.trial.subject.name,
        "message": finding.message,
        "values": case.values,
        "arguments": summarise(case.arguments()),
        **written,
    }


def _how_to_replay(finding: Mapping[str, Any]) -> str:
    ways = [
        f"`{command} {shlex.quote(finding[name])}` reproduces it"
        for name, command in {"save": "cuflash replay", "script": "python"}.items()
        if finding[name]
    ]
    return "; ".join([*ways[:1], *finding["unsaved"]])


def show(report: dict[str, Any], console: Console) -> None:
    rows = {
        "fuzzed": ", ".join(f"{name} ({count})" for name, count in report["examples_of"].items()),
        "options": ", ".join(report["options"]) or "none",
        "checked": "results and gradients" if report["gradients"] else "results",
        "examples": f"{report['examples']} in {report['seconds']:.1f} s, seed {report['seed']}",
    }
    if report["declined"]:
        reasons = (f"{count}: {reason}" for reason, count in report["declined_because"].items())
        rows["declined"] = "\n".join([f"{report['declined']} more", *reasons])
    if finding := report["finding"]:
        rows["finding"] = f"in {finding['in']}, on {finding['values']} values\n{finding['message']}"
        rows["arguments"] = "\n".join(f"{n}: {x}" for n, x in finding["arguments"].items())
        if finding["in"] not in _BACKENDS and finding["message"].startswith("raised"):
            rows["if by design"] = f"{_STATE_SHAPES}, or raise cuflash.testing.Declined"
    elif report["doubt"]:
        rows[INCONCLUSIVE] = report["doubt"]
    elif not report["failures"]:
        rows["clean"] = f"the largest error was {report['worst']:.3f} of its tolerance"
    console.print(facts(rows))


def _check(arguments: argparse.Namespace) -> None:
    require("hypothesis", "testing")
    for name in ("examples", "seconds", "jobs", "variants"):
        if (number := getattr(arguments, name)) is not None and not 0 < number < math.inf:
            raise UsageError(f"--{name} is {number}; it must be a positive number")
    for name in ("arrays", "precision", *_FLAGS):
        if getattr(arguments, name) is not None and arguments.target is None:
            raise UsageError(f"{_FLAGS.get(name, f'--{name}')} needs --target")
    for name in ("backend", "variants"):
        if getattr(arguments, name) and arguments.target is not None:
            raise UsageError(f"--{name} is for cuflash's own kernels; leave out it or --target")
    if arguments.target is not None and not all(arguments.target.partition(":")):
        raise UsageError(f"--target is {arguments.target!r}; it must be MODULE:FUNCTION")


def _files(arguments: argparse.Namespace) -> Mapping[str, Path]:
    """Where a finding is to go, by option. It is better to learn now that it cannot."""
    files = {name: path for name in _FILES if (path := getattr(arguments, name))} or _FILES
    if len({os.path.realpath(path) for path in files.values()}) < len(files):
        raise UsageError(f"--save and --script are both {files['save']}; they must differ")
    for name, path in files.items():
        if path.is_dir():
            raise UsageError(f"--{name} is the folder {path}; it must be a file")
        with writing(path):
            tempfile.TemporaryFile(dir=path.parent).close()
    return files


def _for_cuflash(arguments: argparse.Namespace, seed: int) -> "tuple[dict[str, Any], Job]":
    from cuflash.testing._jobs import Job
    from cuflash.testing._subjects import backends

    dtypes, usable = arguments.dtype or _DTYPES, backends()
    for name in set(arguments.backend or ()) - {each.name for each in usable}:
        refusal = _gpu_for(f"--backend {name}").hopper_refusal
        raise UsageError(f"--backend is {name}; {refusal}")
    named = [each for each in usable if each.name in (arguments.backend or _BACKENDS)]
    chosen = [each for each in named if set(each.dtypes) & set(dtypes)]
    if not chosen:
        raise UsageError("--dtype is float32; --backend hopper needs float16 or bfloat16")
    variants = arguments.variants or max(2, _VARIANTS // arguments.jobs)
    subject = {"fuzzed": [each.name for each in chosen], "options": ["all"], "gradients": True}
    return subject, Job(seed, dtypes, backends=chosen, variants=variants)


def _for_target(arguments: argparse.Namespace, seed: int) -> "tuple[dict[str, Any], Job]":
    from cuflash.testing._jobs import Job
    from cuflash.testing._subjects import Target

    target = Target(arguments.target, arguments.arrays or "numpy")
    if target.arrays == "cupy":
        _gpu_for("--arrays cupy")
    load_target(target)
    dtypes, precision = arguments.dtype or _DTYPES, arguments.precision or "default"
    subject = {"fuzzed": [target.name], "options": target.options}
    job = Job(seed, dtypes, target=target, shapes=_shapes(arguments, target), precision=precision)
    return {**subject, "gradients": target.arrays == "jax"}, job


def _shapes(arguments: argparse.Namespace, target: "Target") -> dict[str, Any]:
    from cuflash.testing import attention_problems

    shapes = {name: x for name in _FLAGS if (x := getattr(arguments, name)) is not None}
    try:
        attention_problems(options=target.options, **shapes)
    except ValueError as error:
        spelled = re.sub(rf"\b({'|'.join(_FLAGS)})\b", lambda name: _FLAGS[name[0]], str(error))
        raise UsageError(spelled) from error
    for name in shapes.get("always", ()):
        if name not in (*target.options, "causal"):  # a kernel can be causal without being told
            raise UsageError(f"--always has {name}; {target.name} needs a parameter of that name")
    return shapes


def _gpu_for(option: str) -> Device:
    """A missing GPU is a wrong call here, because status 1 means a finding."""
    try:
        return find_device()
    except UnavailableError as error:
        raise UsageError(f"{option} needs a GPU: {error}") from error


def load_target(target: "Target") -> None:
    if target.arrays == "jax":
        require("jax", "jax")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    sys.path.insert(0, os.getcwd())
    try:
        function = target.function
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load {target.name}: {type(error).__name__}: {error}") from error
    try:
        named = target.named
    except (TypeError, ValueError) as error:
        raise UsageError(f"{target.name} is {function!r}; it must take q, k and v") from error
    for name, required in named.items():
        if required and name not in (*target.options, "precision", "return_lse"):
            raise UsageError(
                f"{target.name} requires {name!r}, which the fuzzer cannot draw: "
                "give it a default, or rename it after an option of cuflash.attention"
            )


def summarise(arguments: Mapping[str, Any]) -> dict[str, str]:
    return {name: _brief(value) for name, value in arguments.items()}


def _brief(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_brief, value))})"
    if hasattr(value, "shape") and (value.dtype != "int32" or value.size > 8):
        return f"{value.dtype} {value.shape}"
    return str(value)
