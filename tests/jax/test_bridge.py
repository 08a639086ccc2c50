"""The bridge under `cuflash.jax`: XLA's call frame, the CUDA handler, and fresh processes."""
# ruff: noqa: E402

import ctypes
import functools
import itertools
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from cuflash._core.operation import Operation

jax = pytest.importorskip("jax")

from cuflash import MaskMod
from cuflash._core.plan import SCRATCH, Plan, Zero
from cuflash._core.view import Pointer
from cuflash.jax import _call, _handlers, _primitive, _xla
from cuflash.testing import assert_matmul_close
from cuflash.testing._cases import Case, poisoned
from cuflash.testing._tolerance import assert_close, expect
from tests.support import emulator
from tests.support.jax_calls import (
    H100,
    attributes,
    both_passes,
    causal,
    draw,
    lower_for,
    specifications,
    with_lse,
)
from tests.support.processes import run_python

_names = (f"cuflash_test_{number}" for number in itertools.count())


def call_on_cpu(handler, operands, results, **keywords):
    """Runs any handler through XLA's CPU runtime."""
    target = next(_names)
    _xla.register(target, "cpu", execute=handler)
    on_cpu = jax.device_put(operands, jax.devices("cpu")[0])
    return jax.block_until_ready(jax.ffi.ffi_call(target, results)(*on_cpu, **keywords))


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_structs_match_jaxlibs_header():
    structs = {x for x in vars(_xla).values() if isinstance(x, type) and hasattr(x, "_fields_")}
    structs |= {kind for _, kind in _xla._CallFrame._fields_ if hasattr(kind, "_fields_")}
    lines = ['#include "xla/ffi/api/c_api.h"']
    for struct in structs:
        name = struct.__name__
        if struct is _xla._Extension:  # its name differs between versions
            name = "decltype(XLA_FFI_Metadata_Extension::extension_base)"
        for field, kind in struct._fields_:
            if not field.startswith("unused"):
                place = f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
                size = f"sizeof((({name}*)0)->{field}) == {ctypes.sizeof(kind)}"
                lines.append(f"static_assert({place} && {size});")
    constants = {
        "API_MAJOR": _xla._API_MAJOR,
        "Extension_Metadata": _xla._METADATA_EXTENSION,
        "AttrType_STRING": _xla._STRING_ATTRIBUTE,
        "ExecutionStage_INSTANTIATE": _xla._INSTANTIATE_STAGE,
        "HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE": _xla._COMMAND_BUFFER_COMPATIBLE,
        "Error_Code_UNKNOWN": _xla._UNKNOWN_ERROR,
    }
    lines += [f"static_assert(XLA_FFI_{name} == {value});" for name, value in constants.items()]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-xc++", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def introduce(major=0, api_bytes=_xla._Api.SIZE):
    """Asks a handler for its metadata, as an XLA of that version would: (metadata, errors)."""
    errors = []

    def create_error(address):
        errors.append(_xla._ErrorArgs.from_address(address).message.decode())
        return 1

    api = _xla._Api(api_bytes, XLA_FFI_Error_Create=_xla._Function(create_error))
    api.api_version.major_version, api.api_version.minor_version = major, 7
    metadata = _xla._Metadata(_xla._Metadata.SIZE)
    base = _xla._Extension(_xla._MetadataExtension.SIZE, _xla._METADATA_EXTENSION)
    extension = _xla._MetadataExtension(base, ctypes.pointer(metadata))
    frame = _xla._CallFrame(_xla._CallFrame.SIZE, ctypes.addressof(extension), ctypes.pointer(api))
    with mock.patch.object(jax.ffi, "register_ffi_target") as register:
        _handlers.register()
    stages = set(register.call_args.args[1])
    assert stages == {"instantiate", "execute"}  # the others run on every step
    assert _xla._registered[-1](ctypes.addressof(frame)) == (1 if errors else None)
    return metadata, errors


def test_the_cuda_handler_may_be_captured():
    metadata, errors = introduce()
    assert (errors, metadata.traits, metadata.api_version.minor_version) == ([], 1, 7)


def test_an_incompatible_xla_is_refused():
    assert "version 1.7" in introduce(major=1)[1][0]
    assert "XLA_FFI_Api has 96 bytes" in introduce(api_bytes=96)[1][0]


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (lambda frame: 1 / 0, "cuflash: ZeroDivisionError: division by zero"),
        (lambda frame: sys.exit("no"), "cuflash: SystemExit: no"),
        (lambda frame: frame.string(b"absent"), "no string attribute 'absent'"),
        (lambda frame: frame.stream(), "XLA refused XLA_FFI_Stream_Get"),
    ],
)
def test_an_exception_arrives_as_an_xla_error(handler, message):
    x = np.zeros(1, np.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call_on_cpu(handler, [x], x)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "it is in format 2"),
        ('["out", "bfloat16"', '["out", "float16"', "it has room for"),
    ],
)
def test_a_program_of_another_version_is_refused(old, new, message):
    inputs = draw()[:3]
    text = forward_call(inputs).encode().replace(old, new)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"{message}.*export it again"):
        call_on_cpu(_handlers.run_on_cpu, inputs, inputs[0], specification=text)


def test_a_program_in_format_1_still_runs():
    """Users keep exported programs. This one also lacks options, as after more have been added."""
    text = """{"version": 1, "operation": "attention_forward", "options": {"causal": true},
        "operands": [["q", "bfloat16", [2, 24, 4, 64]], ["k", "bfloat16", [2, 40, 2, 64]],
                     ["v", "bfloat16", [2, 40, 2, 64]]],
        "results": [["out", "bfloat16", [2, 24, 4, 64]]], "mapped_axes": 0, "scratch_bytes": 0}"""
    inputs = draw()[:3]
    out = call_on_cpu(_handlers.run_on_cpu, inputs, inputs[0], specification=text)
    assert_close({"out": out}, expect(*inputs, causal=True))


def forward_call(inputs, **fields):
    specs = {name: _call.ArraySpec(x.shape, x.dtype) for name, x in zip("qkv", inputs, strict=True)}
    return _call.CustomCall("attention_forward", {}, specs, ("out",), 0)._replace(**fields)


@pytest.fixture
def fake_gpu(monkeypatch):
    """Mocks in place of the device, the planner and `Program`."""
    gpu = mock.Mock()
    gpu.find_device.return_value = H100
    gpu.plan.return_value = Plan((Zero(Pointer(SCRATCH), 1),), 512, "fake", ())
    monkeypatch.setattr(_primitive, "find_device", gpu.find_device)
    monkeypatch.setattr(_handlers, "find_device", gpu.find_device)
    monkeypatch.setattr(_handlers, "Program", gpu.Program)
    monkeypatch.setattr(Operation, "plan", gpu.plan)
    _handlers._cuda_program.cache_clear()
    yield gpu
    _handlers._cuda_program.cache_clear()


def test_cuda_lowering_adds_scratch_and_repeats_an_unmapped_operand(fake_gpu):
    q, k, v, _, _ = draw((3,))
    lowered = lower_for(("cuda",), jax.vmap(causal, (0, None, None)), q, k[0], v[0])
    (call,) = specifications(lowered)
    assert call["scratch_bytes"] == 512
    assert "-> (tensor<3x24x4x64xbf16>, tensor<512xui8>)" in lowered.as_text()
    problem, views, device, *_ = fake_gpu.plan.call_args.args
    assert (problem.batch_shape, problem.options.causal, device) == ((3,), True, H100)
    assert (views["k"].shape, views["k"].strides) == (k.shape, (0, *k.strides[1:]))
    assert (views["out"].shape, views["out"].strides) == (q.shape, q.strides)
    fake_gpu.Program.assert_not_called()


def test_one_program_for_both_platforms(fake_gpu):
    lowered = lower_for(("cpu", "cuda"), functools.partial(both_passes, with_lse), *draw())
    assert sorted(call["scratch_bytes"] for call in specifications(lowered)) == [0, 0, 512, 512]


def test_a_cuda_program_does_not_depend_on_a_mods_twin(fake_gpu):
    def text(twin):
        attend = functools.partial(causal, mask_mod=MaskMod("kv_pos < n", numpy=twin, n=3.0))
        return attributes(lower_for(("cuda",), attend, *draw()[:3]))[0]

    assert text(lambda kv_pos, n: kv_pos < n) == text(None)
    decoded = _call.CustomCall.decode(text(None)).problem().options.mask_mod
    assert decoded == ("kv_pos < n", (("n", 3.0),), ("n",), (), None)


def test_an_empty_plan_makes_no_custom_call(fake_gpu):
    fake_gpu.plan.return_value = Plan((), 0, "fake", ())
    assert specifications(lower_for(("cuda",), causal, *draw((0,))[:3])) == []


def test_the_cuda_handler_gets_xlas_buffers(fake_gpu, monkeypatch):
    monkeypatch.setattr(_xla.Frame, "stream", lambda frame: 77)  # the CPU runtime has none
    inputs = jax.device_put(draw()[:3], jax.devices("cpu")[0])
    text = forward_call(inputs, scratch_bytes=512).encode()
    shapes = [inputs[0], jax.ShapeDtypeStruct((512,), np.uint8)]
    results = call_on_cpu(_handlers.run_on_cuda, inputs, shapes, specification=text)
    buffers = zip(("q", "k", "v", "out", SCRATCH), (*inputs, *results), strict=True)
    addresses = {name: array.unsafe_buffer_pointer() for name, array in buffers}
    fake_gpu.Program.assert_called_once_with(fake_gpu.plan.return_value, 0)
    fake_gpu.Program.return_value.run.assert_called_once_with(addresses, 77)


@pytest.mark.quick
@pytest.mark.emulated
@pytest.mark.parametrize(
    "mapped", [("q", "dout", "dlse"), ("dout", "dlse")], ids=["vmap", "jacrev"]
)
def test_the_cuda_program_runs_the_real_plans(mapped, monkeypatch):
    """Each call that is lowered for CUDA runs in the emulator, on buffers shaped like XLA's."""
    monkeypatch.setattr(_primitive, "find_device", lambda: emulator.HOPPER)
    full = dict(zip(("q", "k", "v", "dout", "dlse"), draw((2, 2)), strict=True))
    arrays = {name: x if name in mapped else x[0] for name, x in full.items()}
    axes = tuple(0 if name in mapped else None for name in full)
    step = jax.vmap(functools.partial(both_passes, with_lse), axes)
    expected = expect(
        *map(np.broadcast_to, arrays.values(), (x.shape for x in full.values())), causal=True
    )

    for text in attributes(lower_for(("cuda",), step, *arrays.values())):
        call = _call.CustomCall.decode(text)
        arrays |= {name: poisoned(*spec) for name, spec in call.result_specs().items()}
        buffers = {name: arrays[name].reshape(spec.shape) for name, spec in call.buffers().items()}
        plan = call.plan(emulator.HOPPER)
        assert plan.scratch_bytes == call.scratch_bytes
        emulator.run(plan, buffers)
    assert_close({name: arrays[name] for name in ("dq", "dk", "dv")}, expected)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("queries", "keys", "heads"),
    [(1, 2100, 2), (130, 2100, 1), (130, 130, 140)],
    ids=["decoding", "split keys", "many tiles"],
)
def test_a_stored_forward_pass_runs_without_scratch(queries, keys, heads):
    """As after an upgrade, or on another GPU, whose planner would like more than was reserved."""
    arrays = Case("bfloat16", (1,), queries, keys, 1, heads, given=()).arrays()
    assert_close(run_stored("attention_forward", {}, arrays, ("out",), 0), expect(**arrays))


@pytest.mark.emulated
def test_a_stored_backward_pass_runs_with_little_scratch():
    arrays = Case("bfloat16", (1,), 200, 200, 1, 6, given=("dout",)).arrays()
    expected, dout = expect(**arrays), arrays.pop("dout")
    arrays |= run_stored("attention_forward", {}, arrays, ("out", "stats", "residual"), None)
    found = run_stored("attention_backward", {}, arrays | {"dout": dout}, ("dq", "dk", "dv"), 2**15)
    assert_close(found, expected)


@pytest.mark.emulated
def test_a_stored_matmul_runs_without_scratch():
    a, b = np.random.default_rng(0).standard_normal((2, 40, 4096)).astype(np.float16)
    options = {"out_dtype": "float16", "precision": "default", "kernel": "auto"}
    results = run_stored("matmul", options, {"a": a, "b^T": b}, ("out",), 0)
    assert_matmul_close(results["out"], a, b.T)


def run_stored(operation, options, arrays, names, scratch_bytes):
    """Emulates a call with less scratch than it would like, or with None as much."""
    specs = {name: _call.ArraySpec(x.shape, x.dtype) for name, x in arrays.items()}
    call = _call.CustomCall(operation, options, specs, names, 0)
    wanted = call.plan(H100).scratch_bytes
    assert scratch_bytes is None or scratch_bytes < wanted
    call = call._replace(scratch_bytes=wanted if scratch_bytes is None else scratch_bytes)
    results = {name: poisoned(*spec) for name, spec in call.result_specs().items()}
    plan = call.fitting_plan(H100)
    assert plan.scratch_bytes <= call.scratch_bytes
    emulator.run(plan, arrays | results)
    return results


def fake_frame(*, ordinal=0, scratch_bytes=512, first_address=256):
    frame = mock.Mock(_xla.Frame)
    frame.string.return_value = forward_call(draw()[:3], scratch_bytes=scratch_bytes).encode()
    frame.device_ordinal.return_value = ordinal
    frame.addresses.return_value = [first_address, 512, 768, 1024, 1280]
    return frame


def local_gpus(*ordinals):
    gpus = [mock.Mock(local_hardware_id=ordinal) for ordinal in ordinals]
    return mock.patch.object(jax, "local_devices", return_value=gpus)


def test_each_device_loads_once_and_before_executing(fake_gpu):
    with local_gpus(1, 3):
        for _ in range(2):
            _handlers.load_on_cuda(fake_frame())
    assert [call.args[1] for call in fake_gpu.Program.call_args_list] == [1, 3]
    assert fake_gpu.find_device.call_args_list == [mock.call(1), mock.call(3)]
    fake_gpu.Program.return_value.run.assert_not_called()
    _handlers.run_on_cuda(fake_frame(ordinal=3))
    assert (fake_gpu.Program.call_count, fake_gpu.Program.return_value.run.call_count) == (2, 1)


def test_loading_fails_only_if_no_gpu_can_run_the_call(fake_gpu):
    def find_device(ordinal):
        if ordinal == 0:
            raise RuntimeError("too old")
        return H100

    fake_gpu.find_device.side_effect = find_device
    with local_gpus(0), pytest.raises(RuntimeError, match="too old"):
        _handlers.load_on_cuda(fake_frame())
    with mock.patch.object(jax, "local_devices", side_effect=RuntimeError("Unknown backend")):
        _handlers.load_on_cuda(fake_frame())
    with local_gpus(0, 1):
        _handlers.load_on_cuda(fake_frame())
    assert [call.args[1] for call in fake_gpu.Program.call_args_list] == [1]
    with pytest.raises(RuntimeError, match="too old"):
        _handlers.run_on_cuda(fake_frame(ordinal=0))


def test_xla_instantiates_each_call_once_and_takes_its_state():
    stages, target, x = [], next(_names), np.zeros(1, np.float32)

    def instantiate(frame):
        frame.belong_to_this_process()
        with pytest.raises(RuntimeError, match="XLA refused XLA_FFI_State_Set"):  # it has one
            frame.belong_to_this_process()
        stages.append("instantiate")

    _xla.register(target, "cpu", instantiate=instantiate, execute=lambda _: stages.append("run"))
    call = jax.ffi.ffi_call(target, x)
    twice = jax.jit(lambda x: call(call(x)))
    for _ in range(2):
        twice(jax.device_put(x, jax.devices("cpu")[0])).block_until_ready()
    assert stages == ["instantiate"] * 2 + ["run"] * 4


def test_nothing_is_launched_on_unfit_buffers(fake_gpu):
    with pytest.raises(RuntimeError, match="has 256 bytes of scratch and needs 512"):
        _handlers.run_on_cuda(fake_frame(scratch_bytes=256))
    with pytest.raises(ValueError, match="q is at 0x102"):
        _handlers.run_on_cuda(fake_frame(first_address=258))
    fake_gpu.Program.return_value.run.assert_not_called()


@pytest.mark.slow
def test_an_exported_program_runs_in_a_fresh_process(tmp_path):
    """But not, on a CPU, one that needs a mod's twin."""
    pytest.importorskip("flatbuffers")
    allow = [jax.export.DisabledSafetyCheck.custom_call("cuflash")]
    mod = MaskMod("kv_pos < 3", numpy=lambda kv_pos: kv_pos < 3)
    for name, options, platforms in (("plain", {}, None), ("mod", {"mask_mod": mod}, ["cpu"])):
        step = jax.jit(functools.partial(both_passes, functools.partial(with_lse, **options)))
        exported = jax.export.export(step, platforms=platforms, disabled_checks=allow)(*draw())
        (tmp_path / name).write_bytes(exported.serialize())
    code = """
        import pathlib, sys
        import jax, pytest
        from cuflash.testing._tolerance import assert_close, expect
        from tests.support.jax_calls import draw

        def run(name, arrays):
            saved = bytearray(pathlib.Path(sys.argv[1], name).read_bytes())
            return jax.block_until_ready(jax.export.deserialize(saved).call(*arrays))

        assert_close(run("plain", draw()), expect(*draw(), causal=True))
        with pytest.raises(jax.errors.JaxRuntimeError) as error:
            run("mod", jax.device_put(draw(), jax.devices("cpu")[0]))
        print(error.value)
    """
    assert "a NumPy function of another process" in run_python(code, tmp_path)


@pytest.mark.slow
def test_saved_and_cached_programs_run_in_a_fresh_process(tmp_path):
    """The saved one runs first, before anything is traced or lowered there."""
    code = """
        import functools, pathlib, pickle, sys
        import jax
        from jax.experimental.serialize_executable import deserialize_and_load, serialize
        from cuflash.testing._tolerance import assert_close, expect
        from tests.support.jax_calls import both_passes, draw, with_lse

        folder, arrays = pathlib.Path(sys.argv[1]), draw()
        jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        step, file = jax.jit(functools.partial(both_passes, with_lse)), folder / "saved"
        if not file.exists():
            file.write_bytes(pickle.dumps(serialize(step.lower(*arrays).compile())))
        saved = pickle.loads(file.read_bytes())
        for program in (deserialize_and_load(*saved, execution_devices=jax.devices()[:1]), step):
            assert_close(program(*arrays), expect(*arrays, causal=True))
    """
    assert "cache_misses" in run_python(code, tmp_path)
    events = run_python(code, tmp_path)
    assert "cache_hits" in events
    assert "cache_misses" not in events


@pytest.mark.slow
def test_an_interrupt_and_an_exit_in_mid_program():
    code = """
        import _thread, functools, operator, signal
        import jax, jax.numpy as jnp
        from cuflash.jax import attention

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        x = jnp.ones((1, 1, 1))
        small = functools.partial(jax.jit(attention), x, x, x)  # XLA runs it on this thread
        for _ in range(2):
            small().block_until_ready()
        try:  # no Python code runs between the signal and the handler
            jax.block_until_ready(list(map(operator.call, [_thread.interrupt_main, small])))
        except (KeyboardInterrupt, ValueError, jax.errors.JaxRuntimeError) as error:
            print("KeyboardInterrupt" in repr(error))
        print(small().item())

        def layers(x):
            return jax.lax.fori_loop(0, 20, lambda _, x: jnp.sin(attention(x, x, x)), x)

        jax.jit(layers)(jnp.ones((256, 4, 64)))
    """
    assert run_python(code, JAX_PLATFORMS="cpu") == "True\n1.0\n"
