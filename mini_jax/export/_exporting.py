"""Turning a jitted function into an export."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mini_jax._backend import syntax
from mini_jax._backend.lowering import Lowering
from mini_jax._backend.sites import Site, is_settled
from mini_jax._base import config, errors
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import cut
from mini_jax._core import tree
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.staging import trace_rule
from mini_jax._core.tracing import Tracer
from mini_jax._core.types import ShapeDtypeStruct
from mini_jax._ops.sizes import specs as shape_specs
from mini_jax._sharding.devices import default_placement
from mini_jax._sharding.partition_spec import for_cotangent
from mini_jax._sharding.shardings import DEFAULT_MEMORY, NamedSharding
from mini_jax._staged.jit.dispatch import jit
from mini_jax._staged.jit.in_place import InPlace
from mini_jax._staged.jit.stages import Wrapped
from mini_jax._transforms.derivatives import vjp
from mini_jax._xla import artifacts
from mini_jax.export._emitters import StandaloneEmitter, SymbolicEmitter
from mini_jax.export._exported import DisabledSafetyCheck, Exported, Side, assemble

# The kernels of jaxlib and XLA whose meaning stays the same from release to release.
_STABLE_KERNELS = re.compile(
    r"lapack_\w+_ffi|(cu|hip)(solver|sparse|blas|hybrid)?_\w+|Qr|Eigh|LuDecomposition|ApproxTopK|Sharding|"
    r"LayoutConstraint|"
    r"ProductOfElementaryHouseholderReflectors|shape_assertion|stablehlo\.dynamic_\w+|annotate_device_placement"
)


def default_export_platform() -> str:
    """Returns the platform that `export` lowers for unless told otherwise: "cpu", "cuda", "rocm" or "tpu"."""
    return default_placement().platform


class Destination(NamedTuple):
    """What an export, and each of its derivatives, is made for."""

    platforms: Any  # Names, or None for the default.
    disabled_checks: Sequence[DisabledSafetyCheck]
    has_solvers: bool = True  # False for a runtime other than jaxlib.


def _artifact(program: ClosedJaxpr, name: str, platform: str, site: Site, target: Destination) -> bytes:
    is_symbolic = shape_specs.scope_of(program.in_avals) is not None
    emitter = SymbolicEmitter if is_symbolic else StandaloneEmitter
    site = site._replace(memories=(), result_memories=(DEFAULT_MEMORY,) * len(program.out_avals))  # As callers expect.
    site = site._replace(layouts=(), result_layouts=())
    lowering = Lowering(
        program, f"jit_{name}", platform, keep_unused=True, emitter=emitter, has_solvers=target.has_solvers, site=site
    )
    if lowering.callbacks or lowering.ordered or lowering.inspectors:
        raise NotImplementedError(f"{name} prints or calls back into Python, which an export cannot carry.")
    for kernel in artifacts.custom_call_targets(lowering.text):
        if (
            not _STABLE_KERNELS.fullmatch(kernel)
            and DisabledSafetyCheck.custom_call(kernel) not in target.disabled_checks
        ):
            raise ValueError(
                f"{name} calls the kernel {kernel!r}, which may be missing or different where the export is loaded. "
                f"To accept that, pass disabled_checks=[export.DisabledSafetyCheck.custom_call({kernel!r})]."
            )
    body = lowering.text.partition("\n")[2]
    return artifacts.serialize(f"{module_header(f'jit_{name}', is_symbolic, site.size)}\n{body}")


def module_header(name: str, needs_refinement: bool, nr_devices: int) -> str:
    """Returns a module's first line, with the attributes that other runtimes look for."""
    refinement = f"jax.uses_shape_polymorphism = {str(needs_refinement).lower()}"
    return f"module @{syntax.symbol(name)} attributes {{{refinement}, mhlo.num_partitions = {nr_devices} : i32}} {{"


def flat_trees(inputs: int, outputs: int) -> tuple[Any, Any]:
    """Returns the structures of a function from so many positional arrays to a tuple of so many."""
    return tree.structure(((0,) * inputs, {})), tree.structure((0,) * outputs)


def _without_devices(shardings: Sequence[Any], count: int) -> list[NamedSharding | None]:
    found = [s.update(mesh=s.mesh.abstract_mesh) if isinstance(s, NamedSharding) else None for s in shardings]
    return found or [None] * count


def _export_program(program: ClosedJaxpr, name: str, trees: Sequence[Any], site: Site, target: Destination) -> Exported:
    inputs = Side(trees[0], program.in_avals, _without_devices(site.inputs, len(program.in_avals)))
    stated = _without_devices(site.outputs, len(program.out_avals))
    outputs = Side(trees[1], [a.update(sharding=s) if s else a for a, s in zip(program.out_avals, stated)], stated)
    shape_specs.check_determined(inputs.avals, outputs.avals)
    x64 = config.enable_x64.value

    def pull_back(*arrays: Any) -> Sequence[Any]:
        primals, cotangents = cut(arrays, len(inputs.avals))
        return vjp(program, *primals)[1](cotangents)

    def get_vjp(_: Exported) -> Exported:
        avals = program.in_avals + [aval.to_ct_aval() for aval in program.out_avals]
        given, taken = (
            [s.update(spec=for_cotangent(s.spec)) if s and is_settled(s) else None for s in side.shardings]
            for side in (outputs, inputs)
        )
        backwards = site._replace(inputs=(*inputs.shardings, *given), outputs=tuple(taken))
        flat = flat_trees(len(avals), len(inputs.avals))
        with config.enable_x64(x64):
            return _export_program(trace_rule(pull_back, avals), f"{name}_vjp", flat, backwards, target)

    return assemble(
        name,
        inputs,
        outputs,
        {platform: _artifact(program, name, platform, site, target) for platform in target.platforms},
        nr_devices=site.size,
        effects=sorted(map(repr, program.effects)),
        disabled_checks=target.disabled_checks,
        convention=config.export_calling_convention_version.value,
        get_vjp=get_vjp,
    )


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
    return exporter(fun_jit, Destination(platforms, disabled_checks))


def exporter(fun_jit: Wrapped, target: Destination) -> Callable[..., Exported]:
    platforms = target.platforms
    if platforms is not None and (isinstance(platforms, str) or not platforms or "gpu" in platforms):
        raise ValueError(f"platforms is a sequence of names such as 'cpu', 'cuda' and 'tpu', not {platforms!r}.")

    @api_boundary
    def exported(*args: Any, **kwargs: Any) -> Exported:
        shape_specs.scope_of(
            [x for x in tree.leaves((args, kwargs)) if isinstance(x, ShapeDtypeStruct)]
        )  # Refuses two.
        traced = fun_jit.trace(*args, **kwargs)
        if any(isinstance(const, Tracer) for const in traced._spec.program.consts):
            raise errors.UnexpectedTracerError(f"{traced.fun_name} closes over a traced value, and cannot be exported.")
        if InPlace.of(traced._spec.program):
            raise ValueError(f"{traced.fun_name} uses a ref from outside, and cannot be exported. Pass it ref[...].")
        trees, site = (traced.in_tree, traced.out_tree), traced._spec.site
        chosen = target._replace(platforms=platforms or [default_export_platform()])
        return _export_program(traced._spec.program, traced.fun_name, trees, site, chosen)

    return exported
