"""Running the known part of a function, and recording the rest.

`dce_rules[p] = rule(used_outputs, eqn) -> (used_inputs, smaller eqn)`.
`custom_partial_eval_rules[p] = rule(trace, *tracers, **params) -> results` divides an operation for `grad`, and
`partial_eval_jaxpr_custom_rules[p] = rule(policy, unknown, staged, eqn)` for `checkpoint`. That one returns the known
equation, the staged one, which outputs are unknown, which are staged, and the residuals.
"""

from collections.abc import Sequence as _Sequence
from typing import Any as Val

from mini_jax._base.util import pick as _pick
from mini_jax._core.array import Array as _Array
from mini_jax._core.array import typeof as _typeof
from mini_jax._core.dce import without_dead_code as _without_dead_code
from mini_jax._core.staging import StagedTracer as DynamicJaxprTracer
from mini_jax._core.staging import StagingTrace as DynamicJaxprTrace
from mini_jax._core.staging import trace_to_jaxpr as _trace_to_jaxpr
from mini_jax._transforms.partial_eval import PartialTrace as _PartialTrace
from mini_jax.compat._jaxprs.programs import shown as _shown
from mini_jax.compat._program_transforms import (
    close_jaxpr,
    convert_constvars_jaxpr,
    dce_jaxpr,
    dce_jaxpr_consts,
    move_binders_to_back,
    move_binders_to_front,
    partial_eval_jaxpr_nounits,
    prune_closed_jaxpr_outputs,
)
from mini_jax.compat._program_transforms import each as _each
from mini_jax.compat._staging_rules import (
    JaxprTrace,
    JaxprTracer,
    PartialVal,
    custom_partial_eval_rules,
    dce_jaxpr_call_rule,
    dce_rules,
    new_eqn_recipe,
    partial_eval_jaxpr_custom_rules,
)
from mini_jax.compat._wrapped import WrappedFun as _WrappedFun
from mini_jax.compat._wrapped import wrap_init as _wrap_init

dce_jaxpr_closed_call_rule = dce_jaxpr_call_rule


def trace_to_jaxpr_nounits(fun: _WrappedFun, pvals: _Sequence[PartialVal], instantiate: Val = False) -> tuple:
    """Returns the program from unknown inputs to unknown outputs, a `PartialVal` for each output, and the constants."""
    with _PartialTrace(str(fun.debug_info)) as trace:
        outputs = fun.call_wrapped(*[value if aval is None else trace.new_input(aval) for aval, value in pvals])
        forced = _each(instantiate, outputs)
        unknown = [force or (isinstance(x, _Array) and trace.known(x) is None) for x, force in zip(outputs, forced)]
        program = trace.finish(_pick(unknown, outputs))
    program = _shown(program)
    results = [PartialVal.unknown(_typeof(x)) if flag else PartialVal.known(x) for x, flag in zip(outputs, unknown)]
    return program.jaxpr, results, program.consts


def trace_to_jaxpr_dynamic(
    fun: _WrappedFun, in_avals: _Sequence[Val], *, keep_inputs: Val = None, lower: bool = False, auto_dce: bool = False
) -> tuple:
    """Returns the whole program of a flat function, the types of its outputs, and its constants.

    The function receives only the inputs marked in `keep_inputs`. `auto_dce` removes dead code. `lower` asks for a
    program of arrays alone, which every program is here.
    """
    kept = _each(True if keep_inputs is None else keep_inputs, in_avals)
    program = _trace_to_jaxpr(lambda *args: fun.call_wrapped(*_pick(kept, args)), in_avals, str(fun.debug_info))
    program = _shown(_without_dead_code(program)[0] if auto_dce else program)
    program.jaxpr.debug_info = fun.debug_info
    return program.jaxpr, program.out_avals, program.consts


def abstract_eval_fun(fun: Val, *avals: Val, debug_info: Val = None, **params: Val) -> list[Val]:
    """Returns the types of a flat function's outputs."""
    wrapped = _wrap_init(fun, params, debug_info=debug_info)
    return _trace_to_jaxpr(wrapped.call_wrapped, avals, str(wrapped.debug_info)).out_avals
