"""Plans gathered_forward.cu, for both families."""

from cuflash._attention.pipelines import decode
from cuflash._attention.pipelines.steps import Load, Steps, fit_gathered, uses_wgmma
from cuflash._attention.planning import gathering, spans
from cuflash._attention.planning.call import Planning
from cuflash._attention.planning.pages import cache, page_table
from cuflash._core.plan import Refusal

_FILE = "pipelines/gathered_forward"


def configs(call: Planning) -> list[list[Steps]] | Refusal:
    if refusal := gathering.refusal(call):
        return refusal
    if decode.has_few_queries(call):
        return "the gathered forward pass is for many queries"
    found = []
    for part in spans.of_output(call):
        streamed = part.head_dim + part.value_dim
        load = Load(_FILE, False, (part.head_dim,), streamed, part.value_dim, 1, gathers=True)
        # Every span must find the very scores that the backward pass does.
        steps = fit_gathered(part, load, gathering.span(call), uses_wgmma(call))
        if isinstance(steps, Refusal):
            return steps
        found.append(steps)
    return [found]


def plan(call: Planning, tiles: list[Steps]) -> None:
    """The spans of a wide output share the lists, and the room for parts."""
    lists = gathering.Gathering(call)
    for part, steps in zip(spans.of_output(call), tiles, strict=True):
        results = part.tensors("out", "lse", "max", "stats", "residual")
        lists.keep_queries(
            part,
            steps.kernel(part, {"kGatheredRows": True, "kPaged": call.problem.pool is not None}),
            steps.rows,
            gathering.Join(gathering.OUTPUT, part.value_dim, {"results": results}),
            {},
            q=part.tensor("q"),
            k=cache(part, "k"),
            v=cache(part, "v"),
            pages=page_table(part),
        )
