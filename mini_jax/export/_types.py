"""The types and shardings of an export's arguments and results, as JSON."""

from collections.abc import Sequence
from typing import Any

from mini_jax import random
from mini_jax._core import dtypes
from mini_jax._core.types import ShapedArray
from mini_jax._ops.sizes.dimensions import SymbolicScope
from mini_jax._sharding.mesh import AbstractDevice, AbstractMesh, AxisType
from mini_jax._sharding.partition_spec import UNCONSTRAINED, PartitionSpec
from mini_jax._sharding.shardings import NamedSharding
from mini_jax.export._trees import checked_names


def _dtype_name(aval: ShapedArray) -> str:
    if aval.kind != "x":
        return "float0" if aval.kind == "0" else aval.dtype.name
    if isinstance(generator := getattr(aval.dtype, "spec", None), str):
        return f"key:{generator}"
    raise NotImplementedError(f"An export that takes or returns {aval} cannot be stored; pass its bits instead.")


def _encode_sharding(sharding: NamedSharding) -> dict[str, Any]:
    mesh = sharding.mesh
    return {
        "axes": checked_names(mesh.axis_names, "The axes of a mesh"),
        "sizes": mesh.axis_sizes,
        "types": [axis_type.name for axis_type in mesh.axis_types],
        "device": mesh.abstract_device,
        "spec": [{} if entry is UNCONSTRAINED else entry for entry in sharding.spec],
    } | {name: mesh._in_order(axes) for name, axes in sharding.spec._sets().items()}


def _decode_sharding(entry: dict[str, Any] | None) -> NamedSharding | None:
    if entry is None:
        return None
    types, device = [AxisType[name] for name in entry["types"]], entry["device"] and AbstractDevice(*entry["device"])
    mesh = AbstractMesh(entry["sizes"], checked_names(entry["axes"]), types, abstract_device=device)
    sets = {name: set(checked_names(entry.get(name, []))) for name in ("unreduced", "reduced")}
    return NamedSharding(
        mesh, PartitionSpec(*[UNCONSTRAINED if item == {} else item for item in entry["spec"]], **sets)
    )


def encode(avals: Sequence[ShapedArray], shardings: Sequence[NamedSharding | None]) -> list[dict[str, Any]]:
    return [
        {"dtype": _dtype_name(aval), "shape": [n if type(n) is int else str(n) for n in aval.shape]}
        | {"weak": aval.weak_type}
        | {key: _encode_sharding(s) for key, s in (("sharding", sharding), ("explicit", aval.explicit)) if s}
        for aval, sharding in zip(avals, shardings)
    ]


def decode(entries: list[dict[str, Any]], scope: SymbolicScope) -> tuple[list[ShapedArray], list[NamedSharding | None]]:
    avals = []
    for entry in entries:
        name = entry["dtype"]
        dtype = random.key_dtype(name[4:]) if name.startswith("key:") else dtypes.float0 if name == "float0" else name
        shape = [n if type(n) is int else scope._parse(n) for n in entry["shape"]]
        explicit = _decode_sharding(entry.get("explicit"))
        avals.append(ShapedArray(shape, dtypes.as_dtype(dtype), entry["weak"], sharding=explicit))
    return avals, [_decode_sharding(entry.get("sharding")) for entry in entries]
