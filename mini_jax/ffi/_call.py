"""`ffi_call` and its primitive."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._backend.emitter import Emitter, Value
from mini_jax._base.util import BoundedCache, cache_clearers, merge, omit, pick
from mini_jax._core import dtypes
from mini_jax._core.array import to_array
from mini_jax._core.primitive import NO_EFFECTS, Effect, Primitive
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import zero_for
from mini_jax._ops.families import Dims, batch_at
from mini_jax._staged.callbacks import check_vmap_method
from mini_jax._transforms.batching import Axis, batched_type
from mini_jax.ffi._lowering import Kernel, Order, checked_aliases, config_text, orders
from mini_jax.lax._loops import scan


class FfiEffect(Effect):
    """Whatever a kernel does besides filling its results."""


_EFFECTS = frozenset([FfiEffect()])
_plans = BoundedCache(512)
cache_clearers.append(_plans.clear)


def _under_batch(order: Order) -> Order:
    return (*[axis + 1 for axis in order], 0)


class _ForeignCall(Primitive):
    multiple_results = True

    def infer(self, *avals: ShapedArray, results: tuple[ShapedArray, ...], **params: Any) -> list[ShapedArray]:
        return list(results)

    def effects(self, params: dict[str, Any]) -> frozenset[Effect]:
        return _EFFECTS if params["kernel"].has_side_effect else NO_EFFECTS

    def plans(self, params: dict[str, Any]) -> BoundedCache:
        return _plans

    def lower(self, emit: Emitter, out: Any, *operands: Value, kernel: Kernel, **params: Any) -> Any:
        return kernel.write(emit, operands, out)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        if any(aval.kind in dtypes.INEXACT for aval in params["results"]):
            raise ValueError(
                f"The foreign kernel {params['kernel'].target} cannot be differentiated. "
                "Give it a derivative with custom_jvp or custom_vjp."
            )
        outputs = self.bind(*primals, **params)
        return outputs, list(map(zero_for, outputs))

    def batch_over(self, axis: Axis, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, Any]:
        method, kernel = params["vmap_method"] or "sequential", params["kernel"]
        mapped, out_dims = [dim is not None for dim in dims], [0] * len(params["results"])
        if method.startswith("sequential"):

            def step(_: None, rows: Sequence[Any]) -> tuple[None, Any]:
                return None, self.bind(*merge(mapped, omit(mapped, args), rows), **params)

            stacks = [batch_at(x, dim, axis.size) for x, dim in pick(mapped, zip(args, dims))]
            return scan(step, None, stacks, unroll=method == "sequential_unrolled")[1], out_dims
        operands, layouts = list(args), list(kernel.operand_layouts)
        for i, (x, dim) in enumerate(zip(args, dims)):
            is_whole = mapped[i] or method == "broadcast_all" or i in dict(kernel.aliases)
            if is_whole or method == "expand_dims":
                operands[i], layouts[i] = batch_at(x, dim, axis.size if is_whole else 1), _under_batch(layouts[i])
        result_layouts = tuple(map(_under_batch, kernel.result_layouts))
        kernel = kernel._replace(operand_layouts=tuple(layouts), result_layouts=result_layouts)
        results = tuple(batched_type(aval, 0, axis.size) for aval in params["results"])
        return self.bind(*operands, kernel=kernel, results=results, vmap_method=method), out_dims


ffi_call_p = _ForeignCall("ffi_call")


def ffi_call(
    target_name: str,
    result_shape_dtypes: Any,
    *,
    has_side_effect: bool = False,
    vmap_method: str | None = None,
    input_layouts: Sequence[Any] | None = None,
    output_layouts: Any = None,
    input_output_aliases: dict[int, int] | None = None,
    custom_call_api_version: int = 4,
    legacy_backend_config: str | None = None,
) -> Callable:
    """Returns a function that calls a registered kernel: arrays go by position, and its attributes by name.

    An attribute must have the type that the kernel declares, so write `np.float32(1e-5)` for a `float`.

    Args:
        result_shape_dtypes: A `ShapeDtypeStruct`, or a list or tuple of them for a kernel with several results.
        has_side_effect: Runs the kernel even if its results are unused.
        vmap_method: As for `pure_callback`. "sequential", the default, compiles to a loop.
        input_layouts, output_layouts: For each array, None or its axes from major to minor; `(1, 0)` is a matrix
            stored by columns.
        input_output_aliases: Maps an operand's position to that of the result that starts as its copy, or reuses it.
        custom_call_api_version, legacy_backend_config: For an untyped kernel, a version below 4 and its string.
    """
    check_vmap_method("ffi_call", vmap_method)
    is_single = not isinstance(result_shape_dtypes, Sequence)
    structs = [result_shape_dtypes] if is_single else result_shape_dtypes
    for struct in structs:
        if not (hasattr(struct, "shape") and hasattr(struct, "dtype")):
            raise ValueError(
                f"ffi_call: result_shape_dtypes must hold arrays or ShapeDtypeStructs, not {struct!r:.60}."
            )
    results = tuple(ShapedArray(struct.shape, struct.dtype) for struct in structs)
    result_layouts = orders("output_layouts", [output_layouts] if is_single else output_layouts, results, True)

    def call(*args: Any, **attributes: Any) -> Any:
        operands = [to_array(x, f"ffi_call: each operand of {target_name}") for x in args]
        avals = [x.aval for x in operands]
        layouts = orders("input_layouts", input_layouts, avals, True), result_layouts
        config = config_text(custom_call_api_version, attributes, legacy_backend_config)
        aliases = checked_aliases(input_output_aliases, avals, results, layouts)
        kernel = Kernel(target_name, config, *layouts, aliases, bool(has_side_effect), custom_call_api_version)
        outputs = ffi_call_p.bind(*operands, kernel=kernel, results=results, vmap_method=vmap_method)
        return outputs[0] if is_single else tuple(outputs) if isinstance(structs, tuple) else list(outputs)

    return call
