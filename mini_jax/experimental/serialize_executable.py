"""Storing a compiled function's machine code, for the same jaxlib and the same kind of hardware."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax._backend import disk_cache
from mini_jax._backend.executable import Executable, resharded
from mini_jax._backend.sites import Site
from mini_jax._base import config
from mini_jax._core.array import from_host
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, Var
from mini_jax._core.types import ShapedArray
from mini_jax._ops.sizes.dimensions import SymbolicScope
from mini_jax._sharding import devices as _devices
from mini_jax._sharding.devices import Placement, default_placement, placement_for
from mini_jax._sharding.layouts import Layout
from mini_jax._sharding.mesh import Mesh
from mini_jax._sharding.shardings import SingleDeviceSharding
from mini_jax._staged.jit.stages import Compiled, Specialization
from mini_jax._xla import JAXLIB_VERSION, JaxRuntimeError, clients, compiler, kernels
from mini_jax.export import _container, _types
from mini_jax.version import __version__

__all__ = ["deserialize_and_load", "serialize"]

_FILE = _container.Kind(b"\x89MJXE\r\n\x1a", "executable", "deserialize_and_load")


class _Loaded(Compiled):
    """Machine code without the program that it came from."""

    serialized: bytes
    _described = property(lambda self: self._executable.xla)

    def _run_watched(self, arrays: Sequence[Any]) -> list[Any]:
        raise NotImplementedError(f"{self.__name__} was loaded as machine code, in which NaNs cannot be looked for.")


def _made_for(device: Any) -> dict[str, str]:
    """Returns what must be the same where machine code is made and where it runs."""
    found = {
        "mini_jax": __version__,
        "jaxlib": JAXLIB_VERSION,
        "platform": clients.platform_of(device),
        "device": device.device_kind,
    }
    return found | ({"processor": disk_cache.processor()} if device.platform == "cpu" else {})


def _encoded(avals: Sequence[ShapedArray], places: Sequence[Placement]) -> list[dict[str, Any]]:
    named = [place.mesh and place.sharding.update(mesh=place.mesh.abstract_mesh) for place in places]
    entries = _types.encode(avals, named)
    for entry, place in zip(entries, places):
        entry["place"] = place.sharding.memory_kind, place.committed, place.layout and vars(place.layout)
    return entries


def _decoded(entries: list[dict[str, Any]], devices: Sequence[Any]) -> tuple[list[ShapedArray], list[Placement]]:
    (avals, shardings), places = _types.decode(entries, SymbolicScope()), []
    for entry, named in zip(entries, shardings):
        kind, committed, layout = entry["place"]
        sharding = (
            named.update(mesh=named.mesh._on(Mesh(devices, "all"))) if named else SingleDeviceSharding(devices[0])
        )
        committed = committed or tuple(devices) != default_placement().devices
        places.append(
            placement_for(sharding.with_memory_kind(kind), committed).with_layout(layout and Layout(**layout))
        )
    return avals, places


def serialize(compiled: Compiled) -> tuple[bytes, Any, Any]:
    """Returns a compiled function as bytes, with the structures of its arguments and of its result.

    The bytes include the arrays that it closes over.
    """
    if not isinstance(compiled, Compiled):
        raise TypeError(f"serialize takes what jit(f).lower(...).compile() returns, not a {type(compiled).__name__}.")
    if isinstance(compiled, _Loaded):
        return compiled.serialized, compiled.in_tree, compiled.out_tree
    spec, executable = compiled._spec, compiled._executable
    if spec.refs:
        raise ValueError(f"{spec.name} uses refs, so it cannot be serialized. Pass it arrays, and return the new ones.")
    if executable.calls_python or executable.has_effects:
        raise ValueError(f"{spec.name} prints, checks or calls back into Python, so it cannot be serialized.")
    if executable.was_loaded or executable.workspace:
        with config.enable_compilation_cache(False):
            executable = Executable(spec.lowering(spec.placement.platform), spec.options, spec.consumed)
    home, constants = executable.placement, executable.keepers
    text = "".join(module.to_string() for module in executable.xla.hlo_modules())
    manifest = {
        "name": spec.name,
        "made_for": _made_for(home.device),
        "devices": [device.id for device in home.devices],
        "kernels": sorted(set(re.findall(r'custom_call_target="([^"]*)"', text))),
        "kept": list(executable.kept),
        "donated": list(spec.donated),
        "home": _encoded([ShapedArray((), bool)], [home]),
        "constants": _encoded([x.aval for x in constants], executable.constant_places),
        "inputs": _encoded(spec.program.in_avals, executable.inputs),
        "outputs": _encoded([aval for aval, _ in executable.outputs], [place for _, place in executable.outputs]),
    }
    parts = [compiler.serialize(executable.xla, home.device), *[x._stored().tobytes() for x in constants]]
    return bytes(_container.pack(manifest, parts, _FILE)), compiled.in_tree, compiled.out_tree


def _devices_for(manifest: dict[str, Any], backend: Any, given: Sequence[Any] | None) -> list[Any]:
    """Returns the devices to load a program onto, after checking that it was made for such."""
    ids, name = manifest["devices"], manifest["name"]
    if given is None:
        present = {device.id: device for device in _devices.devices(backend)}
        if not present.keys() >= set(ids):
            raise ValueError(
                f"{name} was compiled for the devices {ids}, but there are {list(present)}. Give execution_devices."
            )
        given = [present[number] for number in ids]
    elif backend is not None and not set(given) <= set(_devices.devices(backend)):
        raise ValueError(f"deserialize_and_load: execution_devices {list(given)} are not of the backend {backend!r}.")
    if len(set(given)) != len(ids) or len(given) != len(ids):
        raise ValueError(f"{name} was compiled for {len(ids)} device(s), but execution_devices is {list(given)}.")
    for device in given:
        for what, here in _made_for(device).items():
            if (there := manifest["made_for"].get(what)) != here:
                detail = "another processor" if what == "processor" else f"{what} {there}, and this is {here}"
                raise ValueError(
                    f"{name} was compiled for {detail}. Compile it again, or use export, which is portable."
                )
    by_id = {device.id: device for device in given}
    return [by_id[number] for number in ids] if by_id.keys() == set(ids) else list(given)


def deserialize_and_load(
    serialized: bytes, in_tree: Any, out_tree: Any, backend: Any = None, execution_devices: Sequence[Any] | None = None
) -> Compiled:
    """Returns the compiled function that `serialize` stored, on the devices with the same ids or on as many others.

    Bytes that are damaged, or that another version or kind of device made, are a `ValueError`. They hold machine code,
    which can do anything, so load only those that you trust.
    """
    manifest, (code, *stored) = _container.unpack(_container.verified(serialized, _FILE))
    name, devices = manifest["name"], _devices_for(manifest, backend, execution_devices)
    for what, treedef, entries in (
        ("in_tree", in_tree, manifest["inputs"]),
        ("out_tree", out_tree, manifest["outputs"]),
    ):
        if getattr(treedef, "num_leaves", None) != len(entries):
            raise ValueError(f"{name} needs an {what} with {len(entries)} leaves, as serialize gave, not {treedef}.")
    (home,), (in_avals, inputs) = _decoded(manifest["home"], devices)[1], _decoded(manifest["inputs"], devices)
    (out_avals, outputs), constants = _decoded(manifest["outputs"], devices), []
    for data, aval, place in zip(stored, *_decoded(manifest["constants"], devices)):
        value = np.frombuffer(data, aval.storage.dtype).reshape(aval.storage.shape)
        constants.append((resharded(from_host(aval, value, _devices.placement_on(home.device, False)), place), place))
    for kernel in manifest["kernels"]:
        kernels.prepare(kernel)
    try:
        xla = compiler.deserialize(code, home.devices, {}, (), len(constants) + sum(manifest["kept"]))
    except JaxRuntimeError as error:
        raise ValueError(f"{name} cannot be loaded here. Are the kernels that it calls registered? {error}") from error
    donated, layouts = tuple(manifest["donated"]), [tuple([p.layout for p in side]) for side in (inputs, outputs)]
    executable = Executable.loaded(
        xla, home, constants, inputs, manifest["kept"], donated, list(zip(out_avals, outputs))
    )
    site = Site(home, home.mesh, tuple([place.sharding for place in inputs]) if home.mesh else ())
    site = site._replace(layouts=layouts[0] * any(layouts[0]), result_layouts=layouts[1] * any(layouts[1]))
    signature = ClosedJaxpr(Jaxpr([], list(map(Var, in_avals)), list(map(Var, out_avals)), []), ())
    loaded = _Loaded(Specialization(name, signature, in_tree, out_tree, donated, site, False, {}), executable)
    loaded.serialized = bytes(serialized)
    return loaded
