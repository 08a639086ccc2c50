"""Plans jvp.cu, for both families."""

from cuflash._attention.pipelines.steps import Load, Steps, fit
from cuflash._attention.planning.call import Planning
from cuflash._attention.planning.tangents import Notes
from cuflash._attention.schema import directions_in
from cuflash._core.plan import Refusal


def steps_for(call: Planning, directions: int) -> Steps | Refusal:
    arrays = 1 + directions
    kept, streamed = (call.head_dim,) * arrays, arrays * (call.head_dim + call.value_dim)
    load = Load("pipelines/jvp", False, kept, streamed, 2 * call.value_dim, 2**directions)
    return fit(call, load._replace(crowded=directions > 1))


def configs(call: Planning) -> list[list[Steps]] | Refusal:
    """For one direction and, if there are two, for both."""
    passes = []
    for directions in range(1, len(directions_in(call.views)) + 1):
        if isinstance(steps := steps_for(call, directions), Refusal):
            return steps
        passes.append(steps)
    return [passes]


def plan(call: Planning, passes: list[Steps]) -> None:
    directions, notes = directions_in(call.views), Notes()
    if directions[1:]:
        call.builder.reasons.append("A sweep along each direction first finds its tangent of lse.")
        notes = Notes.of(call, max(steps.rows for steps in passes))
        for direction in directions:
            take_notes(call, passes[0], notes, direction)
    passes[-1].launch(
        call,
        {"kDirections": len(directions), "kTileQ": passes[-1].rows},
        directions=[notes.direction(call, x) for x in directions],
        results=call.tensors("out", "lse", "max"),
        tangents={"out": call.tensor("tout"), "lse": call.tensor("tlse")},
        workspace=notes.workspace,
    )


def take_notes(call: Planning, steps: Steps, notes: Notes, direction: str) -> None:
    steps.launch(
        call,
        {"kDirections": 1, "kNotes": True, "kTileQ": steps.rows},
        directions=[notes.direction(call, direction)],
        workspace=notes.workspace,
        dlse=call.tensor("dlse"),
    )
