"""An exported function, and its description in a file."""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mini_jax._backend import sites
from mini_jax._backend.syntax import tensor_type
from mini_jax._base.util import BoundedCache
from mini_jax._core.types import ShapedArray
from mini_jax._ops.sizes import specs as shape_specs
from mini_jax._ops.sizes.dimensions import SymbolicScope
from mini_jax._sharding.devices import default_placement
from mini_jax._sharding.shardings import NamedSharding
from mini_jax._staged.jit.dispatch import jit
from mini_jax._xla import JAXLIB_VERSION, JaxRuntimeError, artifacts, buffers
from mini_jax.export import _container, _trees, _types
from mini_jax.export._calling import caller_of
from mini_jax.version import __version__

# Numbered as by JAX and TensorFlow's XlaCallModule. For a module with one platform and no tokens, both are the same.
minimum_supported_calling_convention_version = 9
maximum_supported_calling_convention_version = 10

_MOST_DEVICES = 2**20


@dataclasses.dataclass(frozen=True, repr=False)
class DisabledSafetyCheck:
    """A check that an export skips. Make one with `platform()` or `custom_call(name)`."""

    _impl: str

    @classmethod
    def platform(cls) -> "DisabledSafetyCheck":
        """Lets the export be called on a platform that it was not made for, where its first module is used."""
        return cls("platform")

    @classmethod
    def custom_call(cls, target_name: str) -> "DisabledSafetyCheck":
        """Lets the export call a kernel that jaxlib does not promise to keep, such as one of your own."""
        return cls(f"custom_call:{target_name}")

    def is_custom_call(self) -> str | None:
        """Returns the kernel's name, if this is about one."""
        return self._impl.partition(":")[2] or None

    def __repr__(self) -> str:
        return self._impl


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Exported:
    """A function as StableHLO, made by `export` or `deserialize`.

    `in_tree` is the structure of `(args, kwargs)`, and `in_avals` the types of its leaves; `out_tree` and `out_avals`
    describe the result. There is a module for each of `platforms`, and `mlir_module_serialized` is the first one's.
    """

    fun_name: str
    in_tree: Any
    in_avals: tuple[ShapedArray, ...]
    out_tree: Any
    out_avals: tuple[ShapedArray, ...]
    _has_named_shardings: bool
    _in_named_shardings: tuple[Any, ...]
    _out_named_shardings: tuple[Any, ...]
    in_shardings_hlo: tuple[Any, ...]
    out_shardings_hlo: tuple[Any, ...]
    nr_devices: int
    platforms: tuple[str, ...]
    ordered_effects: tuple[Any, ...]
    unordered_effects: tuple[Any, ...]
    disabled_safety_checks: Sequence[DisabledSafetyCheck]
    mlir_module_serialized: bytes
    calling_convention_version: int
    module_kept_var_idx: tuple[int, ...]
    uses_global_constants: bool
    _get_vjp: Callable[["Exported"], "Exported"] | None
    _other_modules: tuple[bytes, ...] = ()  # For the platforms after the first.

    @functools.cached_property
    def call(self) -> Callable:
        """The function, jitted. It works under `jit` and `vmap`, and under `grad` if the export has a VJP."""
        return jit(caller_of(copy.copy(self)))  # This one holds the function, so its programs must not hold this.

    @functools.cached_property
    def _plans(self) -> BoundedCache:
        return BoundedCache(64)

    @functools.cached_property
    def _vjp(self) -> "Exported":
        if self._get_vjp is None:
            raise ValueError(f"The export of {self.fun_name} lacks this derivative. Store it with a higher vjp_order.")
        return self._get_vjp(self)

    @property
    def _modules(self) -> tuple[bytes, ...]:
        return self.mlir_module_serialized, *self._other_modules

    def _artifact_for(self, platform: str) -> bytes:
        if platform in self.platforms:
            return self._modules[self.platforms.index(platform)]
        if DisabledSafetyCheck.platform() not in self.disabled_safety_checks:
            raise ValueError(
                f"{self.fun_name} was exported for {', '.join(self.platforms)}, but is used on {platform}. "
                f"Export it with {platform!r} among its platforms."
            )
        return self.mlir_module_serialized

    def has_vjp(self) -> bool:
        """Whether `vjp()` is available."""
        return self._get_vjp is not None

    def vjp(self) -> "Exported":
        """Returns the export that takes the arguments' leaves and the results' cotangents to the arguments'."""
        return self._vjp

    def mlir_module(self, serialized: bool = True) -> Any:
        """Returns the first platform's StableHLO: as text, or with `serialized=False` as an MLIR module."""
        module = artifacts.deserialize(self.mlir_module_serialized)
        return module.operation.get_asm(enable_debug_info=True) if serialized else module

    def in_shardings_jax(self, mesh: Any) -> tuple[Any, ...]:
        """Returns each argument's sharding on `mesh`, or None where the export leaves that open."""
        return tuple(map(functools.partial(_moved, mesh), self._in_named_shardings, self.in_avals))

    def out_shardings_jax(self, mesh: Any) -> tuple[Any, ...]:
        """Returns each result's sharding on `mesh`, or None where the export leaves that open."""
        return tuple(map(functools.partial(_moved, mesh), self._out_named_shardings, self.out_avals))

    def serialize(self, vjp_order: int = 0) -> bytearray:
        """Returns the bytes that `deserialize` reads, with reverse derivatives up to order `vjp_order`."""
        if vjp_order < 0:
            raise ValueError(f"vjp_order counts derivatives, so it cannot be {vjp_order}.")
        chain = [self]
        for _ in range(vjp_order):
            chain.append(chain[-1].vjp())
        writer = {"mini_jax": __version__, "jaxlib": JAXLIB_VERSION}
        manifest = {"writer": writer, "functions": list(map(_describe, chain))}
        return _container.pack(manifest, [module for exported in chain for module in exported._modules])

    def __repr__(self) -> str:
        return f"Exported(fun_name={self.fun_name!r}, in_avals={self.in_avals}, platforms={self.platforms})"


def _moved(mesh: Any, sharding: NamedSharding | None, aval: ShapedArray) -> NamedSharding | None:
    """Returns the sharding that splits an array in the same way on another mesh."""
    if sharding is None or sharding.mesh.shape_tuple == mesh.shape_tuple:
        return sharding and sharding.update(mesh=mesh)
    site = sites.Site(default_placement(), mesh)
    if (
        mesh.size != sharding.mesh.size
        or (found := sites.sharding_with_tiles(sharding._tiles(aval.ndim), site, ())) is None
    ):
        raise ValueError(f"The export splits {aval} as {sharding}, which the axes of {mesh} cannot do.")
    return found


class Side(NamedTuple):
    """A function's arguments, or its results. A sharding is on an abstract mesh, or None if it is left open."""

    tree: Any
    avals: Sequence[ShapedArray]
    shardings: Sequence[NamedSharding | None]

    def hlo_shardings(self) -> tuple[Any, ...]:
        ranks = [aval.ndim for aval in self.avals]
        return tuple([s and buffers.hlo_sharding(s._counts(n), s._tiles(n)) for s, n in zip(self.shardings, ranks)])


def assemble(
    name: str,
    inputs: Side,
    outputs: Side,
    modules: dict[str, bytes],
    *,
    nr_devices: int = 1,
    effects: Sequence[str] = (),
    disabled_checks: Sequence[DisabledSafetyCheck] = (),
    convention: int = maximum_supported_calling_convention_version,
    get_vjp: Callable[[Exported], Exported] | None = None,
) -> Exported:
    """Returns an export, given each platform's artifact."""
    first, *others = modules.values()
    return Exported(
        fun_name=name,
        in_tree=inputs.tree,
        in_avals=tuple(inputs.avals),
        out_tree=outputs.tree,
        out_avals=tuple(outputs.avals),
        _has_named_shardings=True,
        _in_named_shardings=tuple(inputs.shardings),
        _out_named_shardings=tuple(outputs.shardings),
        in_shardings_hlo=inputs.hlo_shardings(),
        out_shardings_hlo=outputs.hlo_shardings(),
        nr_devices=nr_devices,
        platforms=tuple(modules),
        ordered_effects=(),
        unordered_effects=tuple(effects),
        disabled_safety_checks=tuple(disabled_checks),
        mlir_module_serialized=first,
        calling_convention_version=convention,
        module_kept_var_idx=tuple(range(len(inputs.avals))),
        uses_global_constants=shape_specs.scope_of(inputs.avals) is not None,
        _get_vjp=get_vjp,
        _other_modules=tuple(others),
    )


def _describe(exported: Exported) -> dict[str, Any]:
    scope = shape_specs.scope_of(exported.in_avals)
    return {
        "name": exported.fun_name,
        "platforms": exported.platforms,
        "devices": exported.nr_devices,
        "calling_convention": exported.calling_convention_version,
        "in_tree": _trees.encode(exported.in_tree),
        "out_tree": _trees.encode(exported.out_tree),
        "inputs": _types.encode(exported.in_avals, exported._in_named_shardings),
        "outputs": _types.encode(exported.out_avals, exported._out_named_shardings),
        "constraints": scope.constraints if scope else [],
        "effects": exported.unordered_effects,
        "disabled_checks": list(map(str, exported.disabled_safety_checks)),
    }


def _check_agreement(inputs: Side, outputs: Side, artifact: bytes, nr_devices: int) -> None:
    """Raises unless the parts of a stored function fit together, so that calling it holds no surprise."""
    shape_specs.check_determined(inputs.avals, outputs.avals)
    (call, _), (args, _), (kwargs, names) = (node.node_data() for node in (inputs.tree, *inputs.tree.children()))
    if (call, args, kwargs) != (tuple, tuple, dict) or not all(type(name) is str for name in names):
        raise ValueError("the arguments are not (args, kwargs)")
    if not 0 < operator.index(nr_devices) <= _MOST_DEVICES:
        raise ValueError(f"it cannot run on {nr_devices} devices")
    for side, types in zip((inputs, outputs), artifacts.signature(artifact)):
        if side.tree.num_leaves != len(types) or list(map(tensor_type, side.avals)) != types:
            raise ValueError("the types differ from the module's")
        if any(sharding and sharding.mesh.size != nr_devices for sharding in side.shardings):
            raise ValueError("a mesh has another number of devices")


def _read(entries: list[dict[str, Any]], modules: list[bytes]) -> Exported:
    entry, *later = entries
    scope, count = SymbolicScope(entry["constraints"]), len(entry["platforms"])
    inputs = Side(_trees.decode(entry["in_tree"]), *_types.decode(entry["inputs"], scope))
    outputs = Side(_trees.decode(entry["out_tree"]), *_types.decode(entry["outputs"], scope))
    for artifact in modules[:count]:
        _check_agreement(inputs, outputs, artifact, entry["devices"])
    derivative = _read(later, modules[count:]) if later else None
    return assemble(
        str(entry["name"]),
        inputs,
        outputs,
        dict(zip(map(str, entry["platforms"]), modules[:count], strict=True)),
        nr_devices=entry["devices"],
        effects=entry["effects"],
        disabled_checks=[DisabledSafetyCheck(str(text)) for text in entry["disabled_checks"]],
        convention=entry["calling_convention"],
        get_vjp=None if derivative is None else lambda _: derivative,
    )


def deserialize(blob: bytes | bytearray) -> Exported:
    """Returns the export that `Exported.serialize` stored. A truncated, damaged or newer one raises ValueError."""
    body = _container.verified(blob)
    try:
        manifest, modules = _container.unpack(body)
        writer = manifest["writer"]["jaxlib"]
        return _read(manifest["functions"], modules)
    except JaxRuntimeError as error:
        raise ValueError(
            f"The export was written with jaxlib {writer}, and jaxlib {JAXLIB_VERSION} cannot read its StableHLO. "
            "Install a newer jaxlib."
        ) from error
    except _trees.UnregisteredError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ValueError(f"The export is malformed, though its checksum is right: {error!r:.300}") from error
