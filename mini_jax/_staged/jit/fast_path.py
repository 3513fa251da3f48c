"""How arrays pass through the C++ dispatcher, which sees only buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax._backend.executable import Executable
from mini_jax._backend.spreading import can_spread, spread
from mini_jax._base import config
from mini_jax._base.util import pick
from mini_jax._core import dtypes, transfers
from mini_jax._core.array import Array, ArrayImpl, from_numpy, to_array
from mini_jax._core.functions import Call
from mini_jax._core.types import ShapedArray
from mini_jax._sharding.devices import Placement, placement_on
from mini_jax._xla import buffers, dispatch, pacing, trees

LARGE_UPLOAD = 2**24  # bytes. A call with such a NumPy argument comes to Python, which knows where it is to lie.
_new = object.__new__
_targets: dict[int, Placement] = {}  # By the identity of jaxlib's shardings, which are interned for good.


class _Several:
    """The root of a result's tree for the dispatcher. Its data is the user's treedef and each output's layout.

    It ends with the keepers of the program's constants, which must live for as long as the dispatcher's entry.
    """


class _Single:
    """The same for a result that is one array, which is quicker. Its data is that array's type and placement."""


class _Paced:
    """The same as `_Several`, for a program on several CPU devices."""


def _wrap_single(type_and_placement: tuple, buffers: Sequence[Any]) -> ArrayImpl:
    array = _new(ArrayImpl)
    array.aval, array._placement, _ = type_and_placement
    array._buf, array._host, array._keeper = buffers[0], None, None
    return array


def _wrap_several(tree_and_outputs: tuple, buffers: Sequence[Any]) -> Any:
    """`from_buffer` is written out, since a Python call for each array would double the time."""
    tree, outputs, _ = tree_and_outputs
    arrays = []
    for (aval, placement), buffer in zip(outputs, buffers):
        array = _new(ArrayImpl)
        array.aval, array._placement, array._buf = aval, placement, buffer
        array._host = array._keeper = None
        arrays.append(array)
    return tree.unflatten(arrays)


def _wrap_paced(tree_and_outputs: tuple, buffers: Sequence[Any]) -> Any:
    pacing.keep_pace(buffers)
    return _wrap_several(tree_and_outputs, buffers)


def _result_tree(tree: Any, executable: Executable) -> Any:
    outputs, keepers = executable.outputs, executable.keepers
    root: tuple = (_Paced if executable.is_paced else _Several, (tree, outputs, keepers))
    if tree.node_data() is None and not executable.is_paced:
        root = _Single, (*outputs[0], keepers)
    return trees.make_node(root, [trees.make_node(None, [], trees.DISPATCH)] * len(outputs), trees.DISPATCH)


def _guards(*directions: str) -> bool:
    return any([transfers.level(direction) != "allow" for direction in directions])


def _upload(value: Any) -> tuple[tuple, Any]:
    """Copies a NumPy argument. Left as a leaf, it would be read after the call returns, racing with its owner."""
    if value.nbytes >= LARGE_UPLOAD or config.transfer_guard_host_to_device.value not in (None, "allow"):
        return (NotImplemented,), None
    try:
        array = to_array(value)
    except TypeError:
        return (NotImplemented,), None
    return (array._buffer,), array.aval


# The type is the node's static data, or a key would hit the entry for uint32[2].
trees.DISPATCH.register_dataclass_node(ArrayImpl, ["_dispatched"], ["aval"])
trees.DISPATCH_TO_DONATE.register_dataclass_node(ArrayImpl, ["_dispatched_to_donate"], ["aval"])
for _kind in (np.ndarray, np.int64, np.uint64):  # The dispatcher would narrow those scalars without a warning.
    for _registry in (trees.DISPATCH, trees.DISPATCH_TO_DONATE):
        _registry.register_node(_kind, _upload, lambda aval, buffers: buffers[0])
trees.DISPATCH.register_node(_Single, lambda root: ((), None), _wrap_single)
trees.DISPATCH.register_node(_Several, lambda root: ((), None), _wrap_several)
trees.DISPATCH.register_node(_Paced, lambda root: ((), None), _wrap_paced)


def _laid_out(value: Any, sharding: Any, layout: None) -> Any:
    target, is_buffer = _targets[id(sharding)], hasattr(value, "aval")
    if is_buffer:
        device, kind = buffers.whereabouts(value)
        if can_spread(source := placement_on(device, True).in_memory(kind), target):
            return spread(value.aval, value, source, target)._buffer
    stored = buffers.read(value, value.aval.dtype) if is_buffer else to_array(value)._stored()
    return from_numpy(stored, stored.dtype, placement=target)._buffer


def dispatcher(
    name: str, miss: Callable, donates: bool, static_argnums: Sequence[int] = (), static_argnames: Sequence[str] = ()
) -> Any:
    """Returns a function that calls `miss` for a result and an offer or None, until a signature has an offer."""
    registry = trees.DISPATCH_TO_DONATE if donates else trees.DISPATCH
    return dispatch.make_function(name, miss, static_argnums, static_argnames, registry, config.enable_x64, _laid_out)


def run(executable: Executable, call: Call, arrays: Sequence[Any]) -> tuple[Any, dispatch.FastPath | None]:
    """Runs a call that has missed, and returns what the dispatcher expects of `miss`."""
    must_copy = any([arrays[i]._is_shared() for i in executable.donated])
    return call.out_tree.unflatten(executable(arrays)), None if must_copy else offer(executable, call, arrays)


def offer(executable: Executable, call: Call, arrays: Sequence[Array]) -> dispatch.FastPath | None:
    """Returns what lets C++ repeat this call, or None if calls like it must keep coming to Python."""
    placement = executable.placement
    if executable.has_effects or executable.workspace:
        return None
    if _guards("host_to_device") and any(type(x) is not ArrayImpl for x in call.leaves):
        return None
    for x, place in zip(arrays, executable.inputs):
        if x._placement.layout != place.layout:
            return None
        if x._placement.sharding is not place.sharding:
            # The dispatcher notices only that the number of devices differs.
            is_spread = len(x._placement.devices) == 1 < len(place.devices)
            if not is_spread or place.layout or x.aval.kind == "0" or _guards("host_to_device", "device_to_device"):
                return None
    if scalars := [x for x in call.leaves if type(x) not in (ArrayImpl, np.ndarray)]:
        if not all(type(x) in dtypes.PYTHON_KINDS or isinstance(x, np.number | np.bool_) for x in scalars):
            return None
    if scalars and len(placement.devices) == 1:
        probe = ShapedArray((), dtypes.float32, True)
        if dispatch.widens_scalars(probe, placement.xla_sharding, placement.device) != config.enable_x64.value:
            return None
    constants, outputs = executable.constants, executable.outputs
    places = [x._placement for x in constants] + pick(executable.kept, executable.inputs)
    inputs = [place.xla_for(x.aval) for x, place in zip(constants + pick(executable.kept, arrays), places)]
    _targets.update(zip(map(id, inputs), places))
    return dispatch.FastPath(
        xla_executable=executable.xla,
        out_pytree_def=_result_tree(call.out_tree, executable),
        in_shardings=inputs,
        out_shardings=[place.xla_for(aval) for aval, place in outputs],
        out_avals=[aval.storage for aval, _ in outputs],
        out_committed=[place.committed for _, place in outputs],
        kept_var_bitvec=[True] * len(constants) + list(executable.kept),
        in_device_local_layouts=[None] * len(inputs),
        const_args=[x._buffer for x in constants],
    )
