"""Running the known part of a function, and recording the rest."""

from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from mini_jax._core.array import Array as _Array
from mini_jax._core.array import typeof as _typeof
from mini_jax._core.util import pick as _pick
from mini_jax._transforms.partial_eval import PartialTrace as _PartialTrace
from mini_jax.compat._wrapped import WrappedFun as _WrappedFun


class PartialVal(tuple):
    """`(None, value)` for a known value, or `(aval, None)` for an unknown one."""

    @classmethod
    def known(cls, const: _Any) -> "PartialVal":
        return cls((None, const))

    @classmethod
    def unknown(cls, aval: _Any) -> "PartialVal":
        return cls((aval, None))

    def is_known(self) -> bool:
        return self[0] is None

    def get_known(self) -> _Any:
        return self[1]

    def get_aval(self) -> _Any:
        return _typeof(self[1]) if self.is_known() else self[0]


def trace_to_jaxpr_nounits(fun: _WrappedFun, pvals: _Sequence[PartialVal], instantiate: _Any = False) -> tuple:
    """Returns the program from unknown inputs to unknown outputs, a `PartialVal` for each output, and the constants."""
    with _PartialTrace(fun.debug_info or "partial evaluation") as trace:
        outputs = fun.call_wrapped(*[value if aval is None else trace.new_input(aval) for aval, value in pvals])
        forced = [instantiate] * len(outputs) if isinstance(instantiate, bool) else instantiate
        unknown = [force or (isinstance(x, _Array) and trace.known(x) is None) for x, force in zip(outputs, forced)]
        program = trace.finish(_pick(unknown, outputs))
    results = [PartialVal.unknown(_typeof(x)) if flag else PartialVal.known(x) for x, flag in zip(outputs, unknown)]
    return program.jaxpr, results, program.consts
