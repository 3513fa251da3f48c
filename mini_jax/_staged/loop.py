"""The one way a loop is written as StableHLO, for `while_loop` and `scan`."""

from collections.abc import Callable, Sequence

from mini_jax._backend.emitter import Emitter, Value


def emit_loop(
    emit: Emitter,
    start: Sequence[Value],
    test: Callable[..., Value],
    step: Callable[..., Sequence[Value]],
    ordered: bool,
) -> list[Value]:
    """Writes a loop over the state `start`. If `step` has ordered effects, the token is part of that state."""
    operands = emit.with_token(start, ordered)
    avals = [value.aval for value in operands]
    condition = emit.block(avals, lambda *args: [test(*emit.take_token(args, ordered))])
    body = emit.block(avals, lambda *args: emit.with_token(step(*emit.take_token(args, ordered)), ordered))
    return emit.take_token(emit.op("stablehlo.while", operands, avals, regions=[condition, body]), ordered)
