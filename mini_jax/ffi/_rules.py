"""Lowering rules that call a kernel, for users' own primitives."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mini_jax.ffi._attributes import spelled
from mini_jax.ffi._call import ffi_call_p
from mini_jax.ffi._lowering import Kernel, checked_aliases, config_text, orders


def build_ffi_lowering_function(
    call_target_name: str,
    *,
    operand_layouts: Sequence[Any] | None = None,
    result_layouts: Sequence[Any] | None = None,
    backend_config: Mapping[str, Any] | str | None = None,
    skip_ffi_layout_processing: bool = False,
    **lowering_args: Any,
) -> Callable:
    """Like `ffi_lowering`, but the rule returns an object with the values as its `results`."""
    known = {"has_side_effect", "api_version", "operand_output_aliases", "extra_attributes"}
    if unknown := lowering_args.keys() - known:
        raise TypeError(f"ffi_lowering takes {', '.join(sorted(known))}, but not {', '.join(sorted(unknown))}.")
    version, extra = lowering_args.get("api_version", 4), spelled(lowering_args.get("extra_attributes") or {})
    named, opaque = (backend_config, None) if isinstance(backend_config, Mapping) else ({}, backend_config)

    def call(outs: Sequence[Any], params: dict[str, Any], *operands: Any) -> list[Any]:
        ins = [operand.aval for operand in operands]
        layouts = (
            orders("operand_layouts", operand_layouts, ins, False),
            orders("result_layouts", result_layouts, outs, False),
        )
        aliases = checked_aliases(lowering_args.get("operand_output_aliases"), ins, outs, layouts)
        config, has_side_effect = (
            config_text(version, {**named, **params}, opaque),
            lowering_args.get("has_side_effect"),
        )
        kernel = Kernel(call_target_name, config, *layouts, aliases, bool(has_side_effect), version, extra)
        return ffi_call_p.bind(*operands, kernel=kernel, results=tuple(outs), vmap_method=None)

    def build(ctx: Any, /, *operands: Any, **params: Any) -> Any:
        return types.SimpleNamespace(results=ctx.call(functools.partial(call, ctx.avals_out, params), operands))

    return build


def ffi_lowering(
    call_target_name: str,
    *,
    operand_layouts: Sequence[Any] | None = None,
    result_layouts: Sequence[Any] | None = None,
    backend_config: Mapping[str, Any] | str | None = None,
    skip_ffi_layout_processing: bool = False,
    **lowering_args: Any,
) -> Callable:
    """Returns a rule for `mlir.register_lowering` that calls a kernel, with the primitive's parameters as attributes.

    Args:
        operand_layouts, result_layouts: For each array, None or its axes from minor to major: the reverse of
            `ffi_call`'s order. They are always taken as they are, so `skip_ffi_layout_processing` has no effect.
        backend_config: More attributes, or the string for an untyped kernel.
        lowering_args: `has_side_effect`, `api_version`, `operand_output_aliases` and `extra_attributes`.
    """
    options = {"operand_layouts": operand_layouts, "result_layouts": result_layouts, "backend_config": backend_config}
    build = build_ffi_lowering_function(call_target_name, **options, **lowering_args)  # type: ignore[arg-type]
    return lambda ctx, /, *operands, **params: build(ctx, *operands, **params).results
