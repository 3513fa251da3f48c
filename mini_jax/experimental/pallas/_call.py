"""`pallas_call`."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.source import function_name
from mini_jax._base.util import cut
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.functions import Call, check_callable
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.refs import AbstractRef
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray
from mini_jax._staged.bodies import share_constants
from mini_jax._staged.jit.dispatch import jit
from mini_jax._transforms.discharge import values_of
from mini_jax.experimental.pallas import triton
from mini_jax.experimental.pallas._blocks import block_for, specs_for
from mini_jax.experimental.pallas._grid import Grid
from mini_jax.experimental.pallas._launch import Block, Launch
from mini_jax.experimental.pallas._paths import path_of
from mini_jax.experimental.pallas._primitive import run
from mini_jax.experimental.pallas._specs import GridSpec, no_block_spec, ref_type


def _aliases(
    given: Mapping[int, int], inputs: Sequence[Array], outputs: Sequence[ShapedArray], first: int, title: str
) -> list[int | None]:
    """Returns the input that each output starts as. Those before `first` are prefetched scalars."""
    sources: list[int | None] = [None] * len(outputs)
    for source, target in given.items():
        what = f"{title}: input_output_aliases has {source}: {target}, but"
        if source not in range(first, len(inputs)) or target not in range(len(outputs)):
            raise ValueError(
                f"{what} the inputs are {[*range(first, len(inputs))]} and the outputs {[*range(len(outputs))]}."
            )
        if (inputs[source].shape, inputs[source].dtype) != (outputs[target].shape, outputs[target].dtype):
            raise ValueError(f"{what} that input is {inputs[source].aval} and that output {outputs[target]}.")
        if sources[target] is not None:
            raise ValueError(f"{what} input {sources[target]} has that output already.")
        sources[target] = source
    return sources


def _trace_kernel(call: Call, grid: Grid, avals: Sequence[AbstractRef]) -> ClosedJaxpr:
    def flat(*args: Any) -> list[Array]:
        ids, refs = cut(args, len(grid.sizes))
        with grid.entered(ids):
            if (result := call.apply(refs)) is not None and tree.leaves(result):
                raise ValueError(
                    f"{call.title}: a kernel writes to its output refs, and must not return {result!r:.60}."
                )
        return []

    def names() -> list[str]:
        return [f"program_id({axis})" for axis in range(len(grid.sizes))] + call.leaf_names()

    return trace_to_jaxpr(flat, [*grid.index_types, *avals], call.title, names)  # type: ignore[list-item]


def _launch(
    kernel: Callable,
    out_shape: Any,
    spec: GridSpec,
    aliases: Mapping[int, int],
    args: tuple,
    interpret: Any,
    params: Any,
) -> tuple[Launch, list]:
    title = f"pallas_call({function_name(kernel)})"
    grid, num_scalars = Grid(spec.grid, title), getattr(spec, "num_scalar_prefetch", 0)
    scalars, scalar_tree = tree.flatten(args[:num_scalars])
    inputs, in_tree = tree.flatten(args[num_scalars:])
    outputs, out_tree = tree.flatten(out_shape)
    scratch = spec.scratch_shapes
    by_position, by_name = ((), scratch) if isinstance(scratch, Mapping) else (scratch, {})
    results = out_shape if type(out_shape) is tuple else (out_shape,)
    call = Call("pallas_call", kernel, (*args, *results, *by_position), dict(by_name))
    names, given = call.leaf_names(), Call("pallas_call", kernel, args).arrays()
    arrays = values_of(given)

    types = [AbstractRef(x.aval.strip_weak_type()) for x in arrays]
    types += [ref_type(x, f"{title}: the type of {name}") for x, name in list(zip(call.leaves, names))[len(arrays) :]]
    specs = [no_block_spec] * len(scalars) + specs_for(spec.in_specs, in_tree, title, "in_specs", "the inputs")
    specs += specs_for(spec.out_specs, out_tree, title, "out_specs", "out_shape")
    specs += [no_block_spec] * (len(types) - len(specs))
    prefetched = types[: len(scalars)], scalar_tree
    blocks = [block_for(s, t.inner_aval, grid, prefetched, f"{title}, for {n}") for s, t, n in zip(specs, types, names)]

    out_avals = [aval.inner_aval for aval in types[len(arrays) :][: len(outputs)]]
    sources = _aliases(aliases, arrays, out_avals, len(scalars), title)

    traced = _trace_kernel(call, grid, [aval.update(block.shape) for aval, block in zip(types, blocks)])
    (program, *corners), consts = share_constants([traced, *(block.corner for block in blocks if block.corner)])
    blocks = [block._replace(corner=corners.pop(0)) if block.corner else block for block in blocks]
    consts = values_of(consts)
    launch = Launch(
        program,
        grid.static,
        (*(Block.whole(x.aval) for x in consts), *blocks),
        (len(consts), len(scalars), len(inputs), len(outputs)),
        tuple([None if source is None else len(consts) + source for source in sources]),
        (*["a constant"] * len(consts), *names),
        bool(interpret),
        params if isinstance(params, triton.CompilerParams) else None,
    )
    written = cut(launch.written(), len(consts), len(arrays))
    if any(written[0]) or any(flag and x is not y for flag, x, y in zip(written[1], arrays, given)):
        raise NotImplementedError(f"{title}: a kernel can only read a ref from outside. Give it an output instead.")
    sizes = [ops.convert(size, dtypes.int32) for size in grid.sizes if type(size) is not int]
    return launch, [*sizes, *consts, *(ops.convert(x, x.dtype) if x.weak_type else x for x in arrays)]


def pallas_call(
    kernel: Callable,
    out_shape: Any,
    *,
    grid_spec: GridSpec | None = None,
    grid: Any = (),
    in_specs: Any = no_block_spec,
    out_specs: Any = no_block_spec,
    scratch_shapes: Any = (),
    input_output_aliases: Mapping[int, int] = MappingProxyType({}),
    debug: bool = False,
    interpret: Any = False,
    name: str | None = None,
    compiler_params: Any = None,
    cost_estimate: Any = None,
    metadata: dict[str, str] | None = None,
) -> Callable:
    """Returns a function that calls `kernel(*input_refs, *output_refs, *scratch_refs)` at each point of a grid.

    The results are those of running the steps in row-major order, which a compiled XLA loop does. On CUDA, steps that
    are independent run at once, as a Triton kernel; `explain` says which it is. Memory that has not been written, and
    the part of a block beyond its array, holds NaN or the lowest integer.

    Args:
        out_shape: The shape and dtype of the result, or a pytree of those.
        grid: The number of steps along each axis.
        in_specs, out_specs: A `BlockSpec` for each array. By default the kernel sees it whole.
        scratch_shapes: The types of further refs, which keep their contents from step to step.
        grid_spec: Those four as one object.
        input_output_aliases: Maps the position of an input to that of an output, which starts with its contents.
        debug: Prints the kernel's program, and how the default device runs it.
        interpret: Asks for the loop on every platform.
        compiler_params: Those of `pallas.triton` tune a Triton kernel, and promise that its steps may run at once.
        cost_estimate, metadata: Hints that change nothing.
    """
    check_callable(kernel, "pallas_call")
    separate = not isinstance(grid, tuple) or grid or in_specs is not no_block_spec or out_specs is not no_block_spec
    if grid_spec is not None and (separate or scratch_shapes):
        raise ValueError("pallas_call takes grid_spec, or grid, in_specs, out_specs and scratch_shapes; not both.")
    spec = grid_spec or GridSpec(grid, in_specs, out_specs, scratch_shapes)
    out_shape = tuple(out_shape) if isinstance(out_shape, list) else out_shape

    def call(*args: Any) -> Any:
        launch, operands = _launch(kernel, out_shape, spec, input_output_aliases, args, interpret, compiler_params)
        if debug:
            print(f"The kernel of {call.__name__}:\n{launch.kernel}\n{path_of(launch, call.__name__)}")
        return tree.flatten(out_shape)[1].unflatten(run(launch, operands, call.__name__))

    call.__name__ = call.__qualname__ = name or function_name(kernel)
    return jit(call, inline=True)
