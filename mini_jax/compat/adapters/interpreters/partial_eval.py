"""Running the known part of a function, and recording the rest."""

from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from mini_jax._base.util import pick as _pick
from mini_jax._core.array import Array as _Array
from mini_jax._core.array import typeof as _typeof
from mini_jax._core.dce import without_dead_code as _without_dead_code
from mini_jax._core.jaxpr import Jaxpr as _Jaxpr
from mini_jax._core.staging import StagedTracer as DynamicJaxprTracer
from mini_jax._core.staging import trace_to_jaxpr as _trace_to_jaxpr
from mini_jax._transforms.partial_eval import PartialTrace as _PartialTrace
from mini_jax.compat._jaxprs import programs as _programs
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
    with _PartialTrace(str(fun.debug_info)) as trace:
        outputs = fun.call_wrapped(*[value if aval is None else trace.new_input(aval) for aval, value in pvals])
        forced = [instantiate] * len(outputs) if isinstance(instantiate, bool) else instantiate
        unknown = [force or (isinstance(x, _Array) and trace.known(x) is None) for x, force in zip(outputs, forced)]
        program = trace.finish(_pick(unknown, outputs))
    program = _programs.shown(program)
    results = [PartialVal.unknown(_typeof(x)) if flag else PartialVal.known(x) for x, flag in zip(outputs, unknown)]
    return program.jaxpr, results, program.consts


def trace_to_jaxpr_dynamic(fun: _WrappedFun, in_avals: _Sequence[_Any]) -> tuple:
    """Returns the whole program of a flat function, the types of its outputs, and its constants."""
    program = _programs.shown(_trace_to_jaxpr(fun.call_wrapped, in_avals, str(fun.debug_info)))
    program.jaxpr.debug_info = fun.debug_info
    return program.jaxpr, program.out_avals, program.consts


def dce_jaxpr(jaxpr: _Jaxpr, used_outputs: _Any, instantiate: _Any = False) -> tuple[_Jaxpr, list[bool]]:
    """Returns the program for the used outputs, and which inputs it still takes. Those to `instantiate` stay."""
    used_outputs = [used_outputs] * len(jaxpr.outvars) if isinstance(used_outputs, bool) else used_outputs
    kept = [instantiate] * len(jaxpr.invars) if isinstance(instantiate, bool) else instantiate
    count = len(jaxpr.constvars)
    ours = _programs.own(jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]))
    program, live = _without_dead_code(ours, used_outputs)
    used = [var in live or keep for var, keep in zip(ours.invars[count:], kept)]
    result = _programs.translated(program).jaxpr
    inputs = {"constvars": result.invars[:count], "invars": _pick(used, result.invars[count:])}
    return result.replace(**inputs, debug_info=jaxpr.debug_info), used
