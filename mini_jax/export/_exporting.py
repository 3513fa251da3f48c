"""Turning a jitted function into an export."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._backend.lowering import Lowering
from mini_jax._core import errors, tree
from mini_jax._core.devices import default_placement
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.staging import trace_rule
from mini_jax._core.tracebacks import api_boundary
from mini_jax._core.tracing import Tracer
from mini_jax._core.util import cut
from mini_jax._staged.jit import jit
from mini_jax._staged.ref_rules import InPlace
from mini_jax._staged.stages import Wrapped
from mini_jax._transforms.derivatives import vjp
from mini_jax._xla import artifacts
from mini_jax.export import _shapes
from mini_jax.export._emitters import StandaloneEmitter, SymbolicEmitter
from mini_jax.export._exported import DisabledSafetyCheck, Exported, assemble

# The kernels of jaxlib and XLA whose meaning stays the same from release to release.
_STABLE_KERNELS = re.compile(
    r"lapack_\w+_ffi|(cu|hip)(solver|sparse|blas|hybrid)?_\w+|Qr|Eigh|LuDecomposition|ApproxTopK|Sharding|"
    r"ProductOfElementaryHouseholderReflectors|shape_assertion|stablehlo\.dynamic_\w+|annotate_device_placement"
)


def default_export_platform() -> str:
    """Returns the platform that `export` lowers for unless told otherwise: "cpu", "cuda", "rocm" or "tpu"."""
    return default_placement().platform


def _artifact(program: ClosedJaxpr, name: str, platform: str, disabled: Sequence[DisabledSafetyCheck]) -> bytes:
    emitter = SymbolicEmitter if _shapes.scope_of(program.in_avals) else StandaloneEmitter
    lowering = Lowering(program, f"jit_{name}", platform, keep_unused=True, emitter=emitter)
    if lowering.callbacks or lowering.ordered:
        raise NotImplementedError(f"{name} prints or calls back into Python, which an export cannot carry.")
    for target in artifacts.custom_call_targets(lowering.text):
        if not _STABLE_KERNELS.fullmatch(target) and DisabledSafetyCheck.custom_call(target) not in disabled:
            raise ValueError(
                f"{name} calls the kernel {target!r}, which may be missing or different where the export is loaded. "
                f"To accept that, pass disabled_checks=[export.DisabledSafetyCheck.custom_call({target!r})]."
            )
    return artifacts.serialize(lowering.text)


def _export_program(
    program: ClosedJaxpr,
    name: str,
    trees: Sequence[Any],
    platforms: Sequence[str],
    disabled: Sequence[DisabledSafetyCheck],
) -> Exported:
    def pull_back(*arrays: Any) -> Sequence[Any]:
        primals, cotangents = cut(arrays, len(program.in_avals))
        return vjp(program, *primals)[1](cotangents)

    def get_vjp(_: Exported) -> Exported:
        avals = program.in_avals + [aval.to_tangent_aval() for aval in program.out_avals]
        flat = [tree.flatten(x)[1] for x in (((0,) * len(avals), {}), (0,) * len(program.in_avals))]
        return _export_program(trace_rule(pull_back, avals), f"{name}_vjp", flat, platforms, disabled)

    modules = {platform: _artifact(program, name, platform, disabled) for platform in platforms}
    effects = sorted(map(repr, program.effects))
    return assemble(name, trees, (program.in_avals, program.out_avals), modules, effects, disabled, get_vjp)


def export(
    fun_jit: Wrapped,
    *,
    platforms: Sequence[str] | None = None,
    disabled_checks: Sequence[DisabledSafetyCheck] = (),
    _override_lowering_rules: Any = None,
) -> Callable[..., Exported]:
    """Returns a function that takes a jitted function's arguments, or `ShapeDtypeStruct`s, and returns an `Exported`.

    `platforms` are among "cpu", "cuda", "rocm" and "tpu"; this machine need not have them. Shapes may be symbolic.
    """
    if not isinstance(fun_jit, Wrapped):
        if not (callable(fun_jit) and getattr(fun_jit, "__module__", "").startswith("mini_jax.")):
            raise ValueError(f"export takes the result of jit, not {fun_jit!r}.")
        fun_jit = jit(fun_jit)  # Where JAX's library functions are jitted, ours are not.
    if _override_lowering_rules:
        raise NotImplementedError("export does not support _override_lowering_rules.")
    if platforms is not None and (isinstance(platforms, str) or not platforms or "gpu" in platforms):
        raise ValueError(f"platforms is a sequence of names such as 'cpu', 'cuda' and 'tpu', not {platforms!r}.")

    @api_boundary
    def exported(*args: Any, **kwargs: Any) -> Exported:
        traced = fun_jit.trace(*args, **kwargs)
        if any(isinstance(const, Tracer) for const in traced.jaxpr.consts):
            raise errors.UnexpectedTracerError(f"{traced.fun_name} closes over a traced value, and cannot be exported.")
        if InPlace.of(traced.jaxpr):
            raise ValueError(f"{traced.fun_name} uses a ref from outside, and cannot be exported. Pass it ref[...].")
        chosen = platforms or [default_export_platform()]
        return _export_program(
            traced.jaxpr, traced.fun_name, (traced.in_tree, traced.out_tree), chosen, disabled_checks
        )

    return exported
