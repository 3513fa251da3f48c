"""What some platform's compiler cannot take as it stands."""

import functools
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import is_exotic
from mini_jax._ops.fft import hermitian_rows
from mini_jax._passes.driver import Node, Rules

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
