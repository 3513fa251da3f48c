"""`vmap`."""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import like
from mini_jax._core import tree
from mini_jax._core.array import Array, to_array
from mini_jax._core.functions import Call, check_callable
from mini_jax._core.refs import check_distinct, has_refs
from mini_jax._core.sharing import apart
from mini_jax._core.types import canonicalize_dim, replaced
from mini_jax._ops.families import batch_at
from mini_jax._sharding.mesh import as_names
from mini_jax._sharding.mesh_types import typed_axes
from mini_jax._sharding.partition_spec import axes_in
from mini_jax._transforms.batching import Axis, batch
from mini_jax._transforms.discharge import batch_with_refs, values_of
from mini_jax._transforms.own_mesh import own_mesh
from mini_jax._transforms.vmappable import VMAPPABLE, is_spec, map_with_handlers


def _is_none(node: Any) -> bool:
    return node is None


def check_axes(axes: Any, name: str) -> None:
    for leaf in tree.leaves(axes):
        if (not isinstance(leaf, int | np.integer) or isinstance(leaf, bool)) and not is_spec(leaf):
            raise TypeError(f"vmap: {name} must be an int, None or a pytree of those, but holds {leaf!r}.")


def input_dims(call: Call, in_axes: Any) -> list[int | None]:
    args, kwargs = call.in_tree.children()
    if isinstance(in_axes, tuple) and len(in_axes) != len(args.children()):
        raise ValueError(
            f"{call.title}: in_axes has {len(in_axes)} entries, but the call has {len(args.children())} positional "
            "arguments. Give one for each; keyword arguments are always mapped along axis 0."
        )
    dims = tree.broadcast_prefix(in_axes, args, _is_none, ("in_axes", f"the arguments of {call.title}"))
    return dims + [0] * kwargs.num_leaves


def mapped_size(call: Call, args: list[Any], dims: list[Any], given: Any) -> Any:
    """Returns the common size of the mapped axes. It makes the mapped leaves arrays, and their dims non-negative."""
    sizes = collections.defaultdict(list)
    for i, dim in enumerate(dims):
        if dim is not None:
            if not isinstance(args[i], Array):
                try:
                    args[i] = to_array(args[i])
                except TypeError as error:
                    problem = str(error).replace("An operand", f"the mapped argument {call.leaf_names()[i]}")
                    raise (ValueError if np.ndim(args[i]) == 0 else TypeError)(
                        f"{call.title}: {problem} Give it None in in_axes."
                    ) from None
            if not -args[i].ndim <= dim < args[i].ndim:
                raise ValueError(
                    f"{call.title}: in_axes maps axis {dim} of {call.leaf_names()[i]}, but that is {args[i].aval} and "
                    "has no such axis. To pass it whole to each call, give it None in in_axes."
                )
            dims[i] = int(dim) % args[i].ndim
            sizes[args[i].shape[dim]].append(i)
    if len(found := {*sizes, *([] if given is None else [given])}) == 1:
        return found.pop()
    if not found:
        raise ValueError(f"{call.title}: no array is mapped. Give an axis in in_axes, or the size in axis_size.")
    names = call.leaf_names()
    lines = [
        f"{size} for axis {dims[i]} of {names[i]}, {args[i].aval}" + (f", and {len(more)} more" if more else "")
        for size, (i, *more) in sizes.items()
    ]
    lines += [] if given is None else [f"{given} for axis_size"]
    raise ValueError(
        "\n  ".join(
            [
                f"{call.title}: the mapped axes must have one size, but it is",
                *lines,
                "Give None in in_axes for what is not a batch.",
            ]
        )
    )


def _mapped_sharding(args: Sequence[Any], dims: Sequence[Any]) -> Any:
    """Returns how the arguments' types split the mapped dimension, as the sharding of a vector, if they do."""
    for x, dim in zip(args, dims):
        if dim is not None and (sharding := x.aval.explicit) is not None and sharding.spec[dim] is not None:
            return sharding.update(spec=[sharding.spec[dim]])
    return None


def _contradicts(spmd_axis_name: Any, split: Any) -> bool:
    """Whether `spmd_axis_name` names explicit axes, and other ones than the types do."""
    asked = typed_axes(split.mesh, as_names(spmd_axis_name)).intersection(split.mesh.explicit_axes)
    return bool(asked) and asked != set(axes_in(split.spec))


def _split_along(x: Array, dim: int, split: Any) -> Array:
    spec = x.aval.sharding.spec
    if spec[dim] is not None or not {*axes_in(spec), *spec.unreduced}.isdisjoint(axes_in(split.spec)):
        return x
    entries, reduced = replaced(tuple(spec), dim, split.spec[0]), spec.reduced.difference(axes_in(split.spec))
    return ops.reshard_p.bind(x, sharding=split.update(spec=spec.update(partitions=entries, reduced=reduced)))


def _place_outputs(
    call: Call, outputs: Sequence[Any], dims: Sequence[Any], out_axes: Any, size: Any, sum_match: bool, split: Any
) -> list:
    results = []
    targets = tree.broadcast_prefix(out_axes, call.out_tree, _is_none, ("out_axes", f"the result of {call.title}"))
    for i, (x, dim, target) in enumerate(zip(outputs, dims, targets)):
        if target is None and (dim is None or sum_match):
            results.append(x if dim is None else ops.reduce_sum(x, [dim]))
            continue
        if not isinstance(x, Array):
            x = to_array(x, f"{call.title}: the {tree.leaf_paths(call.out_tree, 'result')[i]}")
        rank = x.ndim + (dim is None)
        if target is None or not -rank <= target < rank:
            why = "differs across the batch" if target is None else f"has only {rank} axes with the batch"
            raise ValueError(
                f"{call.title}: out_axes is {target} for the {tree.leaf_paths(call.out_tree, 'result')[i]}, "
                f"which {why}."
            )
        x = batch_at(x, dim, size, target := int(target) % rank)
        results.append(x if split is None else _split_along(x, target, split))
    return results


def vmap(
    fun: Callable,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Any = None,
    sum_match: bool = False,
) -> Callable:
    """Returns a function that applies `fun` to every slice of its arguments at once.

    Args:
        in_axes: The axis to map over, or None to pass a value whole. A tuple gives one entry for each positional
            argument, and an entry may be a prefix of that argument's pytree. Keyword arguments map along axis 0.
        out_axes: Where the mapped axis goes in each result, in the same form.
        axis_name: The name by which collectives such as `lax.psum` refer to the mapped axis.
        axis_size: Its size, which is needed only if no argument is mapped.
        spmd_axis_name: The mesh axis over which it is sharded.
        sum_match: Sums a result that varies across the batch, where `out_axes` is None.
    """
    check_callable(fun, "vmap")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    if not (isinstance(in_axes, int | np.integer | tuple) or is_spec(in_axes)):
        raise TypeError(
            f"vmap: in_axes must be an int, None, or a tuple with an entry for each argument; write ({in_axes!r},)."
        )
    check_axes(in_axes, "in_axes")
    check_axes(out_axes, "out_axes")
    if axis_size is not None:
        axis_size = canonicalize_dim(axis_size, "vmap: axis_size")

    def map_arrays(fun: Callable, args: tuple, kwargs: dict[str, Any], axis_size: Any) -> Any:
        call = Call("vmap", fun, args, kwargs)
        dims = input_dims(call, in_axes)
        run: Callable = batch
        if has_refs(given := call.leaves):
            check_distinct(call.title, given, call.leaf_names)
            call.leaves = [x if dim is None else values_of([x])[0] for x, dim in zip(given, dims)]
            run = functools.partial(batch_with_refs, given=given)
        size = mapped_size(call, call.leaves, dims, axis_size)

        def flat(*leaves: Any) -> list[Any]:
            outputs, call.out_tree = tree.flatten(call.apply(leaves))
            return outputs

        split = _mapped_sharding(call.leaves, dims)
        if split and spmd_axis_name and _contradicts(spmd_axis_name, split):
            raise ValueError(
                f"{call.title}: spmd_axis_name is {spmd_axis_name!r}, but the arguments' types split the mapped axis "
                f"over {split.spec[0]!r}. Leave it out, or reshard them."
            )
        axis = Axis(axis_name, size, spmd_axis_name or (split and split.spec[0]))
        outputs, out_dims = run(flat, axis, call.leaves, dims, call.title)
        with own_mesh(call.leaves if split else ()):
            outputs = _place_outputs(call, outputs, out_dims, out_axes, size, sum_match, split)
        return call.out_tree.unflatten(apart(outputs, [x for x, d in zip(call.leaves, dims) if d is not None]))

    @like(fun)
    @api_boundary
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if VMAPPABLE:
            return map_with_handlers(map_arrays, fun, args, kwargs, in_axes, out_axes, axis_size)
        return map_arrays(fun, args, kwargs, axis_size)

    return mapped
