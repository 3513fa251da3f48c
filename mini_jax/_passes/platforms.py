"""What some platform's compiler cannot take as it stands."""

import functools
import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import JaxprEqn
from mini_jax._core.primitive import is_exotic
from mini_jax._ops.fft import hermitian_rows
from mini_jax._passes.driver import Node, Rules
from mini_jax._passes.origins import is_hidden, origin_of

NOT_CPU, NOT_TPU = Rules("GPUs and TPUs"), Rules("CPUs and GPUs")


@NOT_CPU.rule(ops.fft_p)
def invert_only_real_spectra(node: Node) -> Any:
    """The result is undefined unless the spectrum is a real signal's, which a cotangent need not be."""
    if node.params["fft_type"] != ops.FftType.IRFFT or node.out.size == 0:
        return None
    lengths = node.params["fft_lengths"]

    def invert(x: Array) -> Array:
        return ops.fft_p.legalize(node.out, hermitian_rows(x, lengths), **node.params | {"fft_lengths": lengths[-1:]})

    return invert


@NOT_TPU.rule(ops.dot_general_p, ops.conv_general_dilated_p)
def multiply_whole_bytes(node: Node) -> Any:
    """XLA fails to multiply integers that are narrower than a byte."""
    chosen = [
        dtypes.integer(8, True) if x.kind in dtypes.INTEGER and is_exotic(x) else x.dtype
        for x in (*node.avals, node.out)
    ]
    if chosen[:2] == [x.dtype for x in node.avals]:
        return None
    return functools.partial(node.primitive.in_dtypes, chosen, node.out, **node.params)


def _is_one_window(eqn: JaxprEqn) -> bool:
    """XLA makes a dynamic slice of a gather that has one index."""
    return eqn.primitive is not ops.gather_p or math.prod(eqn.invars[1].aval.shape[:-1]) == 1


@NOT_TPU.rule(ops.dynamic_slice_p, ops.dynamic_update_slice_p, ops.gather_p, before=(0, 12))
def keep_nested_windows_apart(node: Node) -> Any:
    """XLA would add the starts of a window within a window, without first clamping each to its own array."""
    origin = origin_of(node, node.operands[0])
    is_nested = origin and origin.primitive in (ops.dynamic_slice_p, ops.gather_p) and _is_one_window(origin)
    may_be = node.target.platform == "cpu" and is_hidden(node, origin)  # Only there is a barrier free.
    if not (is_nested or may_be) or not _is_one_window(node.eqn):
        return None
    return lambda x, *others: node.again(*ops.optimization_barrier([x]), *others)
