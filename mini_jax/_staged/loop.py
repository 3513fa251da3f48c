"""The one way a loop is written as StableHLO, for `while_loop` and `scan`."""

from collections.abc import Callable, Sequence

from mini_jax._backend.emitter import Emitter, Value
from mini_jax._backend.narrow_floats import carried, recast


def emit_loop(
    emit: Emitter,
    start: Sequence[Value],
    test: Callable[..., Value],
    step: Callable[..., Sequence[Value]],
    ordered: bool,
) -> list[Value]:
    """Writes a loop over the state `start`. If `step` has ordered effects, the token is part of that state."""

    def given(values: Sequence[Value]) -> list[Value]:
        return emit.with_token(carried(emit, values), ordered)

    def taken(values: Sequence[Value]) -> list[Value]:
        return recast(emit, emit.take_token(values, ordered), [value.aval for value in start])

    operands = given(start)
    avals = [value.aval for value in operands]
    condition = emit.block(avals, lambda *args: [test(*taken(args))])
    body = emit.block(avals, lambda *args: given(step(*taken(args))))
    return taken(emit.op("stablehlo.while", operands, avals, regions=[condition, body]))
