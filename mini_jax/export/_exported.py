"""An exported function, and its description in a file."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import random
from mini_jax._core import dtypes
from mini_jax._core.types import ShapedArray
from mini_jax._core.util import BoundedCache
from mini_jax._staged.jit import jit
from mini_jax._xla import JAXLIB_VERSION, JaxRuntimeError, artifacts
from mini_jax.export import _container, _shapes, _trees
from mini_jax.export._calling import caller_of
from mini_jax.export._dimensions import SymbolicScope
from mini_jax.version import __version__

# Numbered as by JAX and TensorFlow's XlaCallModule. For a module with one platform and no tokens, both are the same.
minimum_supported_calling_convention_version = 9
maximum_supported_calling_convention_version = 10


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
        return jit(caller_of(self))

    @functools.cached_property
    def _plans(self) -> BoundedCache:
        return BoundedCache(64)

    @functools.cached_property
    def _vjp(self) -> "Exported":
        if self._get_vjp is None:
            raise ValueError(
                f"The export of {self.fun_name} was stored without this derivative. Serialize it with a higher vjp_order."
            )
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
        return self._in_named_shardings

    def out_shardings_jax(self, mesh: Any) -> tuple[Any, ...]:
        """Returns each result's sharding on `mesh`, or None where the export leaves that open."""
        return self._out_named_shardings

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


def assemble(
    name: str,
    trees: Sequence[Any],
    avals: Sequence[Sequence[ShapedArray]],
    modules: dict[str, bytes],
    effects: Sequence[str],
    disabled_checks: Sequence[DisabledSafetyCheck],
    get_vjp: Callable[[Exported], Exported] | None,
) -> Exported:
    """Returns an export. `trees` and `avals` are pairs, for the arguments and the results."""
    (inputs, outputs), (first, *others) = map(tuple, avals), modules.values()
    return Exported(
        fun_name=name,
        in_tree=trees[0],
        in_avals=inputs,
        out_tree=trees[1],
        out_avals=outputs,
        _has_named_shardings=True,
        _in_named_shardings=(None,) * len(inputs),
        _out_named_shardings=(None,) * len(outputs),
        in_shardings_hlo=(None,) * len(inputs),
        out_shardings_hlo=(None,) * len(outputs),
        nr_devices=1,
        platforms=tuple(modules),
        ordered_effects=(),
        unordered_effects=tuple(effects),
        disabled_safety_checks=tuple(disabled_checks),
        mlir_module_serialized=first,
        calling_convention_version=maximum_supported_calling_convention_version,
        module_kept_var_idx=tuple(range(len(inputs))),
        uses_global_constants=_shapes.scope_of(inputs) is not None,
        _get_vjp=get_vjp,
        _other_modules=tuple(others),
    )


def _describe_type(aval: ShapedArray) -> dict[str, Any]:
    if aval.kind != "x":
        name = "float0" if aval.kind == "0" else aval.dtype.name
    elif isinstance(generator := getattr(aval.dtype, "spec", None), str):
        name = f"key:{generator}"
    else:
        raise NotImplementedError(f"An export that takes or returns {aval} cannot be stored; pass its bits instead.")
    return {"dtype": name, "shape": [n if type(n) is int else str(n) for n in aval.shape], "weak": aval.weak_type}


def _read_type(entry: dict[str, Any], scope: SymbolicScope) -> ShapedArray:
    name = entry["dtype"]
    dtype = random.key_dtype(name[4:]) if name.startswith("key:") else dtypes.float0 if name == "float0" else name
    shape = [n if type(n) is int else scope._parse(n) for n in entry["shape"]]
    return ShapedArray(shape, dtypes.as_dtype(dtype), entry["weak"])


def _describe(exported: Exported) -> dict[str, Any]:
    scope = _shapes.scope_of(exported.in_avals)
    return {
        "name": exported.fun_name,
        "platforms": exported.platforms,
        "in_tree": _trees.encode(exported.in_tree),
        "out_tree": _trees.encode(exported.out_tree),
        "inputs": list(map(_describe_type, exported.in_avals)),
        "outputs": list(map(_describe_type, exported.out_avals)),
        "constraints": scope.constraints if scope else [],
        "effects": exported.unordered_effects,
        "disabled_checks": list(map(str, exported.disabled_safety_checks)),
    }


def _read(entries: list[dict[str, Any]], modules: list[bytes]) -> Exported:
    entry, *derivatives = entries
    scope, count = SymbolicScope(entry["constraints"]), len(entry["platforms"])
    return assemble(
        entry["name"],
        [_trees.decode(entry[side]) for side in ("in_tree", "out_tree")],
        [[_read_type(described, scope) for described in entry[side]] for side in ("inputs", "outputs")],
        dict(zip(entry["platforms"], modules)),
        entry["effects"],
        list(map(DisabledSafetyCheck, entry["disabled_checks"])),
        (lambda _: _read(derivatives, modules[count:])) if derivatives else None,
    )


def deserialize(blob: bytes | bytearray) -> Exported:
    """Returns the export that `Exported.serialize` stored. A truncated, damaged or newer one raises ValueError."""
    manifest, modules = _container.unpack(blob)
    try:
        artifacts.deserialize(modules[0])
    except JaxRuntimeError as error:
        raise ValueError(
            f"The export was written with jaxlib {manifest['writer']['jaxlib']}, and jaxlib {JAXLIB_VERSION} "
            "cannot read its StableHLO. Install a newer jaxlib."
        ) from error
    return _read(manifest["functions"], modules)
