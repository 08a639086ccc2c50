"""Plans hvp.cu, and the launch of jvp.cu that prepares it, for both families."""

from cuflash._attention.pipelines import jvp
from cuflash._attention.pipelines.steps import Load, Steps, fit
from cuflash._attention.planning import dbias
from cuflash._attention.planning.backward import finish_sinks
from cuflash._attention.planning.call import Planning
from cuflash._attention.planning.sums import ADD_FLOATS, ADD_INTEGERS, FIND_PEAKS
from cuflash._attention.planning.tangents import Notes
from cuflash._core.plan import Refusal


def configs(call: Planning) -> list[list[Steps]] | Refusal:
    """For jvp.cu, then for dK and dV, then for dQ."""
    if isinstance(first := jvp.steps_for(call, 1), Refusal):
        return first
    passes, scores, values = [first], call.head_dim, call.value_dim
    keys, queries = (scores, scores, values, values), (scores, scores, values)
    for load in (
        Load("pipelines/hvp", True, keys, sum(queries), scores + values, 4, reads_stats=True),
        Load("pipelines/hvp", False, queries, sum(keys), scores, 4, reads_stats=True),
    ):
        # A tile of queries must not reach past those that have notes.
        if isinstance(steps := fit(call, load, first.rows), Refusal):
            return steps
        passes.append(steps)
    return [passes]


def plan(call: Planning, passes: list[Steps]) -> None:
    first, by_keys, by_queries = passes
    call.builder.reasons.append(
        "Forward mode first finds each row's statistics and their tangents."
    )
    notes = Notes.of(call, max(first.rows, by_queries.rows))
    jvp.take_notes(call, first, notes, "t")
    sum_steps = (
        (FIND_PEAKS, ADD_INTEGERS) if call.problem.options.deterministic else (ADD_FLOATS, 0)
    )
    for steps, gradient, step in zip((by_keys, by_queries), ("dk", "dq"), sum_steps, strict=True):
        steps.launch(
            call,
            {"kKeyRows": steps.load.key_rows, "kBiasGradient": dbias.step(call, step)},
            direction=notes.direction(call, "t"),
            workspace=notes.workspace,
            score_gradient=call.tensor(gradient),
            dv=call.tensor("dv"),
        )
    if "dbias" in call.views:
        dbias.finish(call)
    if "dsinks" in call.views:
        finish_sinks(call, notes.workspace["dsinks"], notes.workspace["slabs"])
