"""Kernels load whatever state CuPy's disk cache is in, and whichever threads ask for them."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from cuflash._cuda import compile as compiler
from cuflash._cuda import launch
from cuflash._cuda.device import UnavailableError, find_device, import_cupy, nvrtc_version
from tests.support import ROOT
from tests.support.every_kernel import plan_of


def each_file(change):
    def damage(folder):
        files = list(folder.glob("*.cubin"))
        assert files
        for file in files:
            change(file)

    return damage


def put_a_folder_there(file):
    file.unlink()
    file.mkdir()


def make_read_only(folder):
    each_file(Path.unlink)(folder)
    folder.chmod(0o500)


MENDED = {
    "truncated": each_file(lambda file: file.write_bytes(file.read_bytes()[:1000])),
    "garbage": each_file(lambda file: file.write_bytes(bytes(range(256)) * 40)),
    "empty": each_file(lambda file: file.write_bytes(b"")),
}
UNUSABLE = {
    "unreadable": each_file(lambda file: file.chmod(0)),
    "read-only": make_read_only,
    "not a file": each_file(put_a_folder_there),
    "removed": shutil.rmtree,
}
DAMAGE = MENDED | UNUSABLE


def damage(name, folder):
    if name in ("unreadable", "read-only") and os.geteuid() == 0:
        pytest.skip("permissions do not bind root")
    DAMAGE[name](folder)


def start(code, cache):
    environment = os.environ | {"CUPY_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", code]
    return subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    return errors


@pytest.fixture
def without_contexts(monkeypatch):
    monkeypatch.setattr(compiler, "on_gpu", contextlib.nullcontext)
    monkeypatch.setattr(compiler, "beside_captures", contextlib.nullcontext)


@pytest.fixture
def without_driver(monkeypatch, tmp_path, without_contexts):
    """CuPy's own compiler and cache, in `tmp_path`. The binaries go to the mock that this gives."""
    try:
        nvrtc_version()
    except UnavailableError as error:
        pytest.skip(str(error))
    cupy = import_cupy()
    theirs, module = cupy.cuda.compiler, mock.Mock()

    def raw_module(code, options):
        return theirs._compile_module_with_cache(code, options, arch="90")

    replacements = {
        (cupy, "RawModule"): raw_module,
        (cupy.cuda, "Module"): lambda: module,
        (cupy.cuda, "driver"): mock.Mock(),
        (theirs.function, "Module"): lambda: module,
        (theirs, "_kernel_cache_backend"): theirs._DiskKernelCacheBackend(str(tmp_path)),
        (theirs, "_get_arch_for_options_for_nvrtc"): lambda arch: (f"-arch=sm_{arch}", "cubin"),
        (theirs, "_get_max_compute_capability"): lambda: "90",
        (compiler, "_loaded"): {},
    }
    for (owner, name), value in replacements.items():
        monkeypatch.setattr(owner, name, value)
    return module


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_cache_gives_the_same_binary(name, without_driver, tmp_path):
    (kernel,) = plan_of("ladder coalesced").kernels
    compiler.load(kernel, 0)
    whole = {file: file.read_bytes() for file in tmp_path.iterdir()}
    damage(name, tmp_path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        compiler.load(kernel, 1)
    first, second = without_driver.load.call_args_list
    assert first == second
    assert first.args[0].startswith(b"\x7fELF")
    assert ["CUPY_CACHE_DIR" in str(each.message) for each in caught] == [True] * (name in UNUSABLE)
    if name in MENDED:
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == whole


@pytest.mark.slow
def test_a_cache_folder_that_cannot_be_made_is_named(tmp_path):
    pytest.importorskip("cupy")
    (tmp_path / "file").touch()
    code = "from cuflash._cuda.device import import_cupy; import_cupy()"
    errors = start(code, tmp_path / "file" / "cache").communicate()[1]
    assert "UnavailableError" in errors.splitlines()[-1]
    assert "set CUPY_CACHE_DIR" in errors.splitlines()[-1]


@pytest.mark.usefixtures("without_contexts")
def test_threads_that_ask_at_once_get_one_copy_of_a_kernel(monkeypatch):
    """CuPy unloads a copy that is replaced, under the programs that point into it."""
    threads, (kernel,) = 4, plan_of("ladder coalesced").kernels
    all_have_asked = threading.Barrier(threads)

    class Locks(dict):
        def setdefault(self, *given):
            all_have_asked.wait()
            return super().setdefault(*given)

    def load(kernel):
        for _ in range(100):
            os.sched_yield()  # lets the others in, if nothing keeps them out
        return object()

    for name, value in {"_loaded": {}, "_locks": Locks(), "_load": load}.items():
        monkeypatch.setattr(compiler, name, value)
    with ThreadPoolExecutor(threads) as pool:
        assert len(set(pool.map(compiler.load, [kernel] * threads, [0] * threads))) == 1


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_can_compile(tmp_path):
    code = """if True:
        import sys, threading
        from cuflash._cuda import compile
        compile.load = lambda kernel, ordinal: print("loaded", kernel, file=sys.stderr)
        def late():
            threading.main_thread().join()
            compile.load_all(["this"], 0)
        threading.Thread(target=late).start()
    """
    assert finish(start(code, tmp_path)) == "loaded this\n"


def test_an_interrupted_launch_leaves_no_stale_tensor_map(monkeypatch):
    described = {}

    def replace_address(target, address):
        described[target] = address
        raise KeyboardInterrupt

    driver = mock.Mock(launch_config=launch.driver.launch_config)
    driver.encode_tensor_map = lambda target, tensor, address: described.update({target: address})
    driver.library().cuTensorMapReplaceAddress = replace_address
    monkeypatch.setattr(launch, "driver", driver)
    monkeypatch.setattr(launch, "load_all", mock.Mock())
    monkeypatch.setattr(launch, "load", lambda kernel, ordinal: mock.Mock(ptr=0))
    program = launch.Program(plan_of("hopper attention plain"), 0)
    names = ("q", "k", "v", "out", "lse", "stats", "residual", "scratch")
    program.run(dict.fromkeys(names, 1024), 0)
    with pytest.raises(KeyboardInterrupt):
        program.run(dict.fromkeys(names, 2048), 0)
    program.run(dict.fromkeys(names, 1024), 0)
    assert set(described.values()) == {1024}


@pytest.mark.gpu
def test_a_kernel_can_be_inspected_again_beside_a_driver():
    kernel = plan_of("portable matmul deep").kernels[-1]
    assert compiler.inspect(kernel).registers == compiler.inspect(kernel).registers > 0


@pytest.mark.slow
@pytest.mark.usefixtures("without_driver")
def test_threads_may_be_the_first_to_compile(tmp_path):
    code = """
from concurrent.futures import ThreadPoolExecutor
from cuflash._cuda.compile import inspect
from tests.support.every_kernel import plan_of
list(ThreadPoolExecutor(4).map(inspect, plan_of("portable matmul deep").kernels[-1:] * 4))
"""
    finish(start(code, tmp_path))


CALL = "from tests.support.every_kernel import CALLS; CALLS[{!r}].on_gpu()".format


@pytest.mark.slow
@pytest.mark.gpu
def test_two_processes_start_on_an_empty_cache(tmp_path):
    cache, code = tmp_path / "not yet made", CALL("portable attention plain")
    for process in [start(code, cache) for _ in range(2)]:
        finish(process)
    written = {file: file.stat().st_ino for file in cache.iterdir()}
    assert {file.suffix for file in written} == {".cubin"}
    finish(start(code, cache))
    assert {file: file.stat().st_ino for file in cache.iterdir()} == written


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", DAMAGE)
def test_a_process_starts_on_a_damaged_cache(name, tmp_path):
    """The kernel asks for more shared memory than it gets by default."""
    code = CALL("hopper matmul deep" if find_device().arch == 90 else "portable matmul deep")
    finish(start(code, tmp_path))
    damage(name, tmp_path)
    warns = name in UNUSABLE and name != "removed"  # a new process makes the folder again
    assert ("CUPY_CACHE_DIR" in finish(start(code, tmp_path))) == warns
