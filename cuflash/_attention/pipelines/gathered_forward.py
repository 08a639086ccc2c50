"""Plans gathered_forward.cu, for both families."""

from cuflash._attention.pipelines import decode
from cuflash._attention.pipelines.steps import Load, Steps, fit_gathered
from cuflash._attention.planning import gathering
from cuflash._attention.planning.call import Planning
from cuflash._attention.planning.pages import cache, page_table
from cuflash._core.plan import Refusal


def configs(call: Planning) -> list[Steps] | Refusal:
    if refusal := gathering.refusal(call):
        return refusal
    if decode.has_few_queries(call):
        return "the gathered forward pass is for many queries"
    streamed = call.head_dim + call.value_dim
    load = Load("pipelines/gathered_forward", False, (call.head_dim,), streamed, call.value_dim, 1)
    steps = fit_gathered(call, load._replace(gathers=True), gathering.span(call))
    return steps if isinstance(steps, Refusal) else [steps]


def plan(call: Planning, steps: Steps) -> None:
    results = call.tensors("out", "lse", "max", "stats", "residual")
    gathering.Gathering(call).keep_queries(
        steps.kernel(call, {"kGatheredRows": True, "kPaged": call.problem.pool is not None}),
        steps.rows,
        gathering.Join(gathering.OUTPUT, call.value_dim, {"results": results}),
        {},
        q=call.tensor("q"),
        k=cache(call, "k"),
        v=cache(call, "v"),
        pages=page_table(call),
    )
