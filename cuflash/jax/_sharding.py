"""How an attention call is split over devices under plain `jit`: by batch axes and by heads.

Any other axis that is sharded is gathered first. Keys are split by `ring_attention`.
"""
# mypy: allow-untyped-calls

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, use_abstract_mesh

from cuflash._attention.problem import Problem
from cuflash.jax._arrays import Arrays, wide
from cuflash.jax._call import CustomCall

_Run: TypeAlias = Callable[[Arrays], Arrays]
_MeshAxes: TypeAlias = tuple[str, ...]


def _roles(call: CustomCall) -> dict[str, list[str | None]]:
    """For each axis of each array: "batchN", "heads", "kv_heads", or None if it stays whole."""
    problem: Problem = call.problem()
    batch: list[str | None] = [f"batch{axis}" for axis in range(len(problem.batch_shape))]
    if _counts_examples(problem):  # a device's examples must then be consecutive
        own = range(problem.mapped_axes, len(batch))
        for axis in [axis for axis in own if problem.batch_shape[axis] > 1][1:]:
            batch[axis] = None
    roles = {}
    for name, (shape, _) in call.buffers().items():
        row = problem.row(name)
        pooled = problem.pool and "Hkv" in row.core  # any example may read any page
        axes = batch[: problem.mapped_axes if pooled else None]
        axes += [None] * (len(shape) - len(axes))
        if head := row.axis("H", "Hkv"):
            axes[head] = "kv_heads" if _key_head_axis(problem, name) else "heads"
        roles[name] = [role if size > 1 else None for role, size in zip(axes, shape, strict=True)]
    return roles


def _key_head_axis(problem: Problem, name: str) -> int | None:
    """Where an array has an entry for each key head, if query heads share those."""
    row = problem.row(name)
    if row.grouped and problem.block_group > 1:
        return row.axis("H")
    return row.axis("Hkv") if problem.group > 1 else None


def _counts_examples(problem: Problem) -> bool:
    options = problem.options
    return bool(options.dropout or options.score_mod or options.mask_mod)


class _Split:
    """The mesh axes that each role is split over: as in the first operand where it is."""

    def __init__(self, call: CustomCall, mesh: Any, specs: Sequence[Any]) -> None:
        self.problem: Problem = call.problem()
        self._mesh, self._roles = mesh, _roles(call)
        self._axes: dict[str | None, _MeshAxes] = {}
        for (name, (shape, _)), spec in zip(call.operands.items(), specs, strict=True):
            for role, size, entry in zip(self._roles[name], shape, spec, strict=False):
                self._offer("heads" if role == "kv_heads" else role, size, _mesh_axes(entry))
        if self.problem.kv_heads % self._parts(self._over("heads")) == 0:
            self._axes["kv_heads"] = self._over("heads")

    def _offer(self, role: str | None, size: int, axes: _MeshAxes) -> None:
        parts, kv_heads = self._parts(axes), self.problem.kv_heads
        keeps_groups = role != "heads" or kv_heads % parts == 0 or parts % kv_heads == 0
        free = set(axes).isdisjoint(itertools.chain(*self._axes.values()))
        if role and axes and free and keeps_groups and size % parts == 0:
            self._axes.setdefault(role, axes)

    def _over(self, role: str | None) -> _MeshAxes:
        return self._axes.get(role, ())

    def _parts(self, axes: _MeshAxes) -> int:
        return math.prod(self._mesh.shape[axis] for axis in axes)

    def spec(self, name: str) -> list[_MeshAxes]:
        return [self._over(role) for role in self._roles[name]]

    def sharding(self, spec: Sequence[_MeshAxes]) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*(axes or None for axes in spec)))

    def run_share(self, run: _Run, operands: Arrays) -> Arrays:
        """One device's part of the call."""
        problem, heads = self.problem, operands["q"].shape[-2]
        first_head = self._index(self._over("heads")) * heads
        operands = dict(operands)
        if _counts_examples(problem):
            own = slice(problem.mapped_axes, len(problem.batch_shape))
            examples = math.prod(operands["q"].shape[own])
            first_example = self._index(sum(self.spec("q")[own], ())) * examples
            outer = operands.get("origin", jnp.zeros((1,) * own.stop + (4,), jnp.int32))
            operands["origin"] = outer + jnp.array([first_example, first_head, 0, 0], jnp.int32)
        if self._over("heads") == self._over("kv_heads"):
            results = run(operands)
        else:
            results = _on_one_key_head(problem, run, operands, first_head // problem.group)
        for name in results:  # a gradient is summed over the devices that share its primal
            used = set(itertools.chain(*self.spec(name)))
            if shared := sorted(set(itertools.chain(*self._axes.values())) - used):
                total = jax.lax.psum(results[name].astype(wide(problem.dtype)), shared)
                results[name] = total.astype(results[name].dtype)
        return results

    @staticmethod
    def _index(axes: _MeshAxes) -> Any:
        return jax.lax.axis_index(axes) if axes else 0


def _on_one_key_head(problem: Problem, run: _Run, operands: Arrays, head: Any) -> Arrays:
    """With more devices than key heads, each holds them all and reads one."""
    axes = {name: axis for name in operands if (axis := _key_head_axis(problem, name))}
    own = {n: jax.lax.dynamic_slice_in_dim(operands[n], head, 1, axis) for n, axis in axes.items()}
    results = run(operands | own)
    is_own = (jnp.arange(operands["k"].shape[-2]) == head)[:, None]
    return results | {n: jnp.where(is_own, results[n], 0) for n in results.keys() & {"dk", "dv"}}


def _mesh_axes(entry: Any) -> _MeshAxes:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def result_shardings(call: CustomCall, shardings: Sequence[NamedSharding]) -> list[NamedSharding]:
    """With explicit mesh axes, the shardings in the results' types."""
    mesh = max((sharding.mesh for sharding in shardings), key=lambda mesh: not mesh.empty)
    if not (mesh.explicit_axes and isinstance(call.problem(), Problem)):
        return [NamedSharding(mesh, PartitionSpec())] * len(call.results)
    given = dict(zip(call.operands, (sharding.spec for sharding in shardings), strict=True))
    split, results = _Split(call, mesh, [*given.values()]), []
    for name in call.results:
        spec = split.spec(name)
        primal = split.problem.row(name).name
        if primal != name and primal in given:  # JAX wants a derivative to have its primal's type
            own = [_mesh_axes(entry) for entry in given[primal]][call.mapped_axes :]
            free = set(itertools.chain(*own)).isdisjoint
            spec = [axes if free(axes) else () for axes in spec[: call.mapped_axes]] + own
        results.append(split.sharding(spec))
    return results


def is_partitioned(call: CustomCall, axis_context: Any) -> bool:
    """Whether attention is being lowered on a mesh of several devices, outside any `shard_map`."""
    on_mesh = getattr(axis_context, "abstract_mesh", None) is not None
    return on_mesh and axis_context.num_devices > 1 and isinstance(call.problem(), Problem)


def partitioned(call: CustomCall, whole: Callable[..., Sequence[jax.Array]], run: _Run) -> Any:
    """A function like `whole`, in which each device calls `run` on its own share."""

    def partition(mesh: Any, arrays: Sequence[Any], _: Any) -> tuple[Any, ...]:
        split = _Split(call, mesh, [array.sharding.spec for array in arrays])

        def share(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            with use_abstract_mesh(AbstractMesh((), ())):  # XLA is past reading shardings here
                results = split.run_share(run, dict(zip(call.operands, arrays, strict=True)))
            return tuple(results[name] for name in call.results)

        shardings = (
            tuple(split.sharding(split.spec(name)) for name in names)
            for names in (call.results, call.operands)
        )
        return mesh, share, *shardings

    function = custom_partitioning(lambda *arrays: tuple(whole(*arrays)))
    function.def_partition(partition, sharding_rule=_rule(call))
    return function


def _rule(call: CustomCall) -> str:
    """In einsum's notation, which axes XLA should try to shard alike."""
    roles, unique = _roles(call), (f"whole{number}" for number in itertools.count())
    terms = {name: " ".join(role or next(unique) for role in axes) for name, axes in roles.items()}
    sides = (", ".join(terms[name] for name in names) for names in (call.operands, call.results))
    return " -> ".join(sides)
