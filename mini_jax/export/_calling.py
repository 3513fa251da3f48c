"""Calling an export: its functions join the program of whoever calls it."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._backend.syntax import tensor_type
from mini_jax._base.util import BoundedCache, merge, omit, pick
from mini_jax._core import tree
from mini_jax._core.primitive import NO_EFFECTS, Effect, Primitive, any_unreduced
from mini_jax._core.types import ShapedArray
from mini_jax._ops.families import Dims
from mini_jax._ops.sizes import specs as shape_specs
from mini_jax._staged.custom.custom_vjp import custom_vjp
from mini_jax._xla import artifacts


class ExportedEffect(Effect):
    """Whatever the kernels that an export calls do besides computing their results."""

    repeatable = False


_EFFECTS = frozenset([ExportedEffect()])


def _specialised(artifact: bytes, exported: Any, avals: Sequence[ShapedArray], prefix: str) -> str:
    """Returns the definitions of a symbolic export, for arguments of these static types."""
    given, taken, returned = (list(map(tensor_type, group)) for group in (avals, exported.in_avals, exported.out_avals))
    inputs, results = ", ".join(f"%c{i}" for i in range(len(given))), ", ".join(returned)
    outputs = ", ".join(f"%r{i}" for i in range(len(returned)))
    lines = [
        f"func.func public @main({', '.join(f'%a{i}: {t}' for i, t in enumerate(given))}) -> ({results}) {{",
        *[f"%c{i} = stablehlo.convert %a{i} : ({a}) -> {b}" for i, (a, b) in enumerate(zip(given, taken))],
        f"{outputs}{' = ' if outputs else ''}func.call @symbolic_main({inputs}) : ({', '.join(taken)}) -> ({results})",
        f'"func.return"({outputs}) : ({results}) -> ()',
        "}",
    ]
    return artifacts.refined_definitions("\n".join([*lines, artifacts.definitions(artifact, "symbolic_")]), prefix)


def _cast(emit: Emitter, value: Value, aval: ShapedArray) -> Value:
    return value if value.type == tensor_type(aval) else emit.op("stablehlo.convert", [value], aval)


def _constrained(emit: Emitter, values: Sequence[Value], shardings: Sequence[Any]) -> list[Value]:
    return [x if sharding is None else emit.constrain(x, sharding) for x, sharding in zip(values, shardings)]


class _CallExported(Primitive):
    multiple_results = True
    propagates, linear_in = False, any_unreduced

    def effects(self, params: dict[str, Any]) -> frozenset[Effect]:
        return _EFFECTS if params["exported"].unordered_effects else NO_EFFECTS

    def plans(self, params: dict[str, Any]) -> BoundedCache:
        return params["exported"]._plans

    def infer(self, *avals: ShapedArray, exported: Any) -> list[ShapedArray]:
        varying = frozenset().union(*[aval.vma for aval in avals])
        return [aval.update(vma=varying) for aval in shape_specs.results_for(exported, avals)]

    def lower(self, emit: Emitter, out: list[ShapedArray], *operands: Value, exported: Any) -> list[Value]:
        if exported.nr_devices == 1:  # It states no shardings, so it fits any number of devices.
            return self._call(emit, out, operands, exported)
        if emit.mesh.manual_axes or exported.nr_devices != emit.module.site.size:
            here = "inside shard_map or pmap" if emit.mesh.manual_axes else f"on {emit.module.site.size}"
            raise ValueError(
                f"{exported.fun_name} was exported for {exported.nr_devices} devices, but is called {here}. "
                "Put an argument on a mesh of that size with device_put, or call set_mesh."
            )
        results = self._call(emit, out, _constrained(emit, operands, exported._in_named_shardings), exported)
        return _constrained(emit, results, exported._out_named_shardings)

    def _call(self, emit: Emitter, out: list[ShapedArray], operands: Sequence[Value], exported: Any) -> list[Value]:
        avals, module = tuple([x.aval for x in operands]), emit.module
        stays_symbolic = shape_specs.scope_of(avals) is not None
        if (key := (exported, avals)) not in module.callees:
            prefix, artifact = f"exported_{next(module.numbers)}_", exported._artifact_for(emit.platform)
            if stays_symbolic or shape_specs.scope_of(exported.in_avals) is None:
                text = artifacts.definitions(artifact, prefix)
            else:
                text = _specialised(artifact, exported, avals, prefix)
            artifacts.load_kernels(text)
            module.functions.append(text)
            module.callees[key] = f"{prefix}main", []
        callee = {"callee": f"@{module.callees[key][0]}"}
        if not stays_symbolic:
            return emit.op("func.call", operands, out, callee)
        args = [_cast(emit, x, aval) for x, aval in zip(operands, exported.in_avals)]
        results = emit.op("func.call", args, list(exported.out_avals), callee)
        return [_cast(emit, result, aval) for result, aval in zip(results, out)]

    def batch(self, args: Sequence[Any], dims: Dims, *, exported: Any) -> tuple[Any, Any]:
        mapped = [dim is not None for dim in dims]
        rows = [ops.moveaxis(x, dim, 0) for x, dim in pick(mapped, zip(args, dims))]
        results = lax.map(lambda row: self.bind(*merge(mapped, omit(mapped, args), row), exported=exported), rows)
        return results, [0] * len(results)


call_exported_p = _CallExported("call_exported")


def _flat_caller(exported: Any) -> Callable:
    @custom_vjp
    def flat(*arrays: Any) -> list[Any]:
        return call_exported_p.bind(*arrays, exported=exported)

    flat.defvjp(
        lambda *arrays: (_flat_caller(exported)(*arrays), arrays),  # Naming `flat` here would make a cycle.
        lambda arrays, cotangents: tuple(exported.vjp().call(*arrays, *cotangents)),
    )

    return flat


def caller_of(exported: Any) -> Callable:
    """Returns the Python function that calls an export, whose derivative calls the export's `vjp()`."""
    flat = _flat_caller(exported)

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree.flatten((args, kwargs))
        if structure != exported.in_tree:
            detail = tree.difference(structure, exported.in_tree, "this call", "the one that was exported")
            raise ValueError(
                f"The export of {exported.fun_name} takes (args, kwargs) of one structure, "
                f"without the static ones: {detail}."
            )
        return exported.out_tree.unflatten(flat(*leaves))

    call.__name__ = call.__qualname__ = f"call_exported_{exported.fun_name}"
    return call
