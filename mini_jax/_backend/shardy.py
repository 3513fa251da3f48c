"""Shardy's spelling of meshes and shardings."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mini_jax._backend import syntax
from mini_jax._core.types import ShapedArray, is_static
from mini_jax._sharding.mesh import AnyMesh
from mini_jax._sharding.partition_spec import UNCONSTRAINED, axes_by_dim, padded
from mini_jax._sharding.shardings import NamedSharding

Factors = Sequence[Sequence[Any]]  # For each dimension of an array, its factors from major to minor.


def axis(name: Any) -> str:
    """XLA prints a mesh and parses it again, and crashes on a backslash escape; so those become percent escapes."""
    return syntax.string((name if isinstance(name, str) else repr(name)).replace("%", "%25")).replace("\\", "%")


def sharding_rule(
    operands: Sequence[Factors], results: Sequence[Factors], sizes: Mapping[Any, int], special: Mapping[str, Collection]
) -> str:
    """Returns the rule by which dimensions that have the same factors are split alike. `special` lists some by kind."""
    names = {factor: f"z_{n - 17}" if n > 17 else chr(ord("i") + n) for n, factor in enumerate(sizes)}
    ins, outs = (
        ", ".join(syntax.ints("".join(map(names.__getitem__, dim)) for dim in array) for array in side)
        for side in (operands, results)
    )
    table = ", ".join(f"{names[factor]}={size}" for factor, size in sizes.items())
    listed = {kind: ", ".join(names[f] for f in sizes if f in factors) for kind, factors in special.items()}
    kinds = "".join(f" {kind}={{{text}}}" for kind, text in listed.items() if text)
    return f"#sdy.op_sharding_rule<({ins})->({outs}) {{{table}}}{kinds}, custom>"


def batch_rule(count: int, operands: Sequence[ShapedArray], results: Sequence[ShapedArray]) -> dict[str, str]:
    """Returns the attributes by which a kernel says that its arrays share their first `count` axes and no others."""
    batch, avals = operands[0].shape[:count], (*operands, *results)
    if not all(aval.shape[:count] == batch and is_static(*aval.shape) for aval in avals):
        return {}
    arrays = [[[dim if dim < count else (i, dim)] for dim in range(aval.ndim)] for i, aval in enumerate(avals)]
    sizes = {factor: size for array, aval in zip(arrays, avals) for (factor,), size in zip(array, aval.shape)}
    rule = sharding_rule(arrays[: len(operands)], arrays[len(operands) :], sizes, {})
    return {"mhlo.frontend_attributes": f'{{num_batch_dims = "{count}"}}', "sdy.sharding_rule": rule}


class Meshes:
    """The meshes that one module declares. They all lie on the program's devices, in the same order."""

    def __init__(self) -> None:
        self._symbols: dict[str, str] = {}

    def _symbol(self, layout: str) -> str:
        return self._symbols.setdefault(layout, f"@mesh_{len(self._symbols)}".removesuffix("_0"))

    def symbol(self, mesh: AnyMesh) -> str:
        return self._symbol(syntax.ints(f"{axis(name)}={size}" for name, size in mesh.shape_tuple))

    def groups(self, mesh: AnyMesh, axes: Collection[Any]) -> str:
        """Returns the groups of devices that differ only along some axes, from major to minor."""
        listed = syntax.ints(f"#stablehlo.axis_ref<name = {axis(name)}>" for name in axes)
        return f"#stablehlo.replica_group_mesh_axes<mesh = {self.symbol(mesh)}, axes = {listed}>"

    def pinned(self, everywhere: bool, aval: Any, position: int = 0) -> str:
        """Returns the sharding of a result that is computed whole: by each device itself, or by that at `position`."""
        dims = ["{}"] * aval.storage.ndim if everywhere and aval is not syntax.TOKEN else []
        return f"<{self._symbol('[]' if everywhere else f'[], device_ids=[{position}]')}, {syntax.ints(dims)}>"

    def sharding(
        self, sharding: NamedSharding, aval: ShapedArray, is_open: bool = False, manual: Collection[Any] = ()
    ) -> str:
        """Returns a value's sharding, less the `manual` axes. If `is_open`, the compiler may split it further."""
        if aval is syntax.TOKEN:
            return f"<{self.symbol(sharding.mesh)}, []>"
        dims = []
        for entry, names in zip(padded(sharding.spec, aval.ndim), axes_by_dim(sharding.spec, aval.ndim)):
            items = [axis(name) for name in names if name not in manual] + ["?"] * (is_open or entry is UNCONSTRAINED)
            dims.append(f"{{{', '.join(items)}}}")
        dims += ["{}"] * (aval.storage.ndim - aval.ndim)
        return f"<{self.symbol(sharding.mesh)}, {syntax.ints(dims)}>"

    def declarations(self) -> list[str]:
        return [f"  sdy.mesh {symbol} = <{layout}>" for layout, symbol in self._symbols.items()]
