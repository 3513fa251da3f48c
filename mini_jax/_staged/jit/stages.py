"""The stages from a function to machine code: traced, lowered, compiled."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from mini_jax._backend.executable import Executable, resharded
from mini_jax._backend.lowering import Lowering
from mini_jax._backend.sites import Site, common_placement, with_devices
from mini_jax._base import config, errors
from mini_jax._base.context import state
from mini_jax._base.hooks import hooks
from mini_jax._base.tracebacks import api_boundary
from mini_jax._core import tree
from mini_jax._core.array import Array, ArrayImpl
from mini_jax._core.functions import Call
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.refs import check_distinct
from mini_jax._core.tracing import Tracer
from mini_jax._core.types import ShapedArray, ShapeDtypeStruct
from mini_jax._sharding.devices import Placement, local_devices
from mini_jax._sharding.mesh import AbstractMesh
from mini_jax._staged.call import fused_p
from mini_jax._staged.jit import fast_path
from mini_jax._staged.jit.formats import check_layouts
from mini_jax._staged.jit.in_place import InPlace, run_in_place
from mini_jax._xla import compiler, described

CompilerOptions = dict[str, str | bool | int | float]


class ArgInfo:
    """The type of one array argument, and whether it is donated."""

    def __init__(self, aval: ShapedArray, donated: bool) -> None:
        self.shape, self.dtype, self.donated, self._aval = aval.shape, aval.dtype, donated, aval

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArgInfo) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._aval, self.donated))

    def __repr__(self) -> str:
        return f"ArgInfo({self._aval}, donated={self.donated})"


class Specialization(NamedTuple):
    """A jitted function's program for one signature, with all that was asked of its compilation."""

    name: str
    program: ClosedJaxpr
    in_tree: Any
    out_tree: Any
    donated: tuple[bool, ...]
    site: Site
    keep_unused: bool
    options: Mapping[str, Any]
    refs: InPlace | None = None
    marks: tuple = ()  # The frontend attributes that were in force when it was traced.

    @property
    def placement(self) -> Placement:
        return self.site.home

    @property
    def consumed(self) -> Sequence[bool]:
        """Whether the compiled program takes over the memory of each of its inputs."""
        return self.refs.written if self.refs else self.donated

    def lowering(self, platform: str, with_lines: bool = False) -> Lowering:
        program, keep_unused = (self.refs.pure, True) if self.refs else (self.program, self.keep_unused)
        with config.overriding({config.ambient_marks: self.marks}):
            return Lowering(
                program, f"jit_{self.name}", platform, self.consumed, keep_unused, with_lines, site=self.site
            )


def describe_outputs(program: ClosedJaxpr, out_tree: Any) -> Any:
    return out_tree.unflatten(map(ShapeDtypeStruct.like, program.out_avals))


def check_not_deleted(call: Call, arrays: Sequence[Array]) -> None:
    for i, x in enumerate(arrays):
        if type(x) is ArrayImpl and x.is_deleted():
            raise x._deleted_error(f"{call.title} cannot take the argument {call.leaf_names()[i]}.")


def check_shardings(call: Call, arrays: Sequence[Any], expected: Sequence[Any]) -> None:
    """Raises if a committed argument lies otherwise than the sharding stated for it, if any."""
    for i, (x, sharding) in enumerate(zip(arrays, expected)):
        if sharding is None or type(x) is not ArrayImpl or not x.committed or x.sharding is sharding:
            continue
        if not x.sharding.is_equivalent_to(sharding.with_memory_kind(x.sharding.memory_kind), x.ndim):
            raise ValueError(
                f"{call.title} takes {call.leaf_names()[i]} as {sharding}, but it lies as {x.sharding}. "
                "Move it with device_put first."
            )


class _Stage:
    def __init__(self, spec: Specialization) -> None:
        self._spec = spec
        self.in_tree, self.out_tree = spec.in_tree, spec.out_tree

    @property
    def args_info(self) -> Any:
        """`(args, kwargs)` without the static ones, with an `ArgInfo` for each array."""
        return self.in_tree.unflatten(map(ArgInfo, self._spec.program.in_avals, self._spec.donated))

    @property
    def in_avals(self) -> Any:
        """`(args, kwargs)` without the static ones, with the type of each array."""
        return self.in_tree.unflatten(self._spec.program.in_avals)

    @property
    def out_info(self) -> Any:
        """The result, with a `ShapeDtypeStruct` for each array."""
        return describe_outputs(self._spec.program, self.out_tree)

    @property
    def donate_argnums(self) -> tuple[int, ...]:
        """The positions of the donated arrays among all the arguments' leaves."""
        return tuple(i for i, donated in enumerate(self._spec.donated) if donated)


class Traced(_Stage):
    """A function traced for one signature. `jaxpr` is its program, as `make_jaxpr` shows it."""

    @property
    def jaxpr(self) -> ClosedJaxpr:
        return hooks.jax_forms().shown(self._spec.program)

    @property
    def fun_name(self) -> str:
        return self._spec.name

    def taking(self, in_tree: Any) -> "Traced":
        """Returns the same program, for the same leaves in another structure of `(args, kwargs)`."""
        return Traced(self._spec._replace(in_tree=in_tree))

    def lower(self, *, lowering_platforms: Sequence[str] | None = None) -> "Lowered":
        """Returns the program as StableHLO, for the platform it would run on or for the one that is named."""
        platforms = tuple(lowering_platforms or [self._spec.placement.platform])
        if not set(platforms) <= {"cpu", "cuda", "rocm", "tpu", self._spec.placement.platform}:
            raise ValueError(f"lowering_platforms is a tuple of cpu, cuda, rocm or tpu, not {lowering_platforms!r}.")
        if len(platforms) > 1:
            raise NotImplementedError("A program is lowered for one platform at a time.")
        if any(isinstance(const, Tracer) for const in self._spec.program.consts):
            raise errors.UnexpectedTracerError(
                f"{self._spec.name} closes over a traced value, so it cannot be lowered by itself."
            )
        return Lowered(self._spec, platforms[0])


class Lowered(_Stage):
    """A function as StableHLO, ready to be compiled."""

    def __init__(self, spec: Specialization, platform: str, with_lines: bool = False) -> None:
        super().__init__(spec)
        self._lowering = spec.lowering(platform, with_lines)

    def as_text(self, dialect: str | None = None, *, debug_info: bool = False) -> str:
        """Returns the StableHLO, or with "hlo" the unoptimised HLO. `debug_info` adds the user's lines."""
        text = (self._spec.lowering(self._lowering.platform, True) if debug_info else self._lowering).text
        if not _is_hlo(dialect):
            return text
        return compiler.to_hlo(text).as_hlo_module().to_string() if debug_info else compiler.to_hlo(text).as_hlo_text()

    def compiler_ir(self, dialect: str | None = None) -> Any:
        """Returns the MLIR module, or with "hlo" the XLA computation."""
        return (compiler.to_hlo if _is_hlo(dialect) else compiler.parse)(self._lowering.text)

    def cost_analysis(self) -> dict[str, float]:
        """Returns XLA's estimate of "flops", "bytes accessed" and the like, before it optimises."""
        return compiler.estimate_cost(self._lowering.text, local_devices(backend="cpu")[0])  # Plugins offer none.

    def compile(
        self, compiler_options: CompilerOptions | None = None, *, device_assignment: Sequence[Any] | None = None
    ) -> "Compiled":
        """Compiles the program, with any of XLA's options by name. `device_assignment` fills an abstract mesh."""
        spec = self._spec
        if device_assignment is not None:
            site = with_devices(spec.site, device_assignment)
            return Lowered(spec._replace(site=site), site.home.platform).compile(compiler_options)
        if self._lowering.platform != spec.placement.platform and not isinstance(spec.site.mesh, AbstractMesh):
            raise ValueError(
                f"{spec.name} was lowered for {self._lowering.platform}, "
                f"and cannot be compiled for {spec.placement.device}."
            )
        spec = spec._replace(options={**spec.options, **(compiler_options or {})})
        return Compiled(spec, Executable(self._lowering, spec.options, spec.consumed, keeps_memory=True))


def _is_hlo(dialect: str | None) -> bool:
    if dialect not in (None, "stablehlo", "hlo"):
        raise ValueError(f"The dialect is 'stablehlo' or 'hlo', not {dialect!r}.")
    return dialect == "hlo"


class Compiled(_Stage):
    """Machine code for one signature. Call it without the static arguments."""

    def __init__(self, spec: Specialization, executable: Executable) -> None:
        super().__init__(spec)
        self.__name__, self._executable = spec.name, executable
        # The dispatcher calls back into a copy, so that no cycle keeps the program's constants alive.
        self._dispatch = fast_path.dispatcher(spec.name, copy.copy(self)._miss, any(spec.donated))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatch(*args, **kwargs)

    @api_boundary
    def _miss(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if self._spec.placement.is_described:
            raise described.refusal(self._spec.placement.device)
        spec, call = self._spec, Call("compiled", self, args, kwargs)
        if call.in_tree != spec.in_tree:
            detail = tree.difference(call.in_tree, spec.in_tree, "this call", "the one it was compiled for")
            raise TypeError(f"{call.title} takes (args, kwargs) of one structure, without the static ones: {detail}.")
        arrays = call.arrays()
        if state.trace is not state.eager and any(isinstance(x, Tracer) for x in arrays):
            raise TypeError(f"{call.title} is machine code and cannot be transformed; transform the jitted function.")
        for i, (x, aval) in enumerate(zip(arrays, spec.program.in_avals)):
            if not x.aval.matches(aval):
                raise TypeError(f"{call.title} was compiled for {aval} as {call.leaf_names()[i]}, but got {x.aval}.")
        check_not_deleted(call, arrays)
        is_watched = hooks.debugger.is_needed(spec.program)
        if refs := spec.refs:
            check_distinct(call.title, arrays, call.leaf_names, refs.held)
            run = self._run_watched if is_watched else self._executable
            return spec.out_tree.unflatten(run_in_place(run, [*refs.held, *arrays], refs.written)), None
        common_placement(arrays, spec.placement if spec.placement.committed else None)
        check_shardings(call, arrays, spec.site.inputs)
        if spec.site.layouts:
            formats = zip(tree.leaves(self.input_formats), self._executable.kept)
            check_layouts(call, arrays, [expected.layout if kept else None for expected, kept in formats])
        call.out_tree = spec.out_tree
        if is_watched:
            return spec.out_tree.unflatten(self._run_watched(arrays)), None
        return fast_path.run(self._executable, call, arrays)

    def _run_watched(self, arrays: Sequence[Array]) -> list[Array]:
        """Runs the program rather than the machine code, so that the debugging options see it."""
        spec = self._spec
        program, written = (spec.refs.pure, spec.refs.written) if spec.refs else (spec.program, ())
        results = state.eager.process(fused_p, arrays, {"jaxpr": program, "name": spec.name, "in_place": written})
        return [resharded(x, place) for x, (_, place) in zip(results, self._executable.outputs)]

    @property
    def input_shardings(self) -> Any:
        """`(args, kwargs)`, with the sharding that each array is expected in."""
        held = len(self._spec.refs.held) if self._spec.refs else 0
        return self.in_tree.unflatten([place.sharding for place in self._executable.inputs[held:]])

    @property
    def output_shardings(self) -> Any:
        """The result, with the sharding of each array."""
        written = sum(self._spec.refs.written) if self._spec.refs else 0
        return self.out_tree.unflatten([place.sharding for _, place in self._executable.outputs[written:]])

    @property
    def input_formats(self) -> Any:
        """`(args, kwargs)`, with the sharding and the layout that each array is expected in."""
        refs = self._spec.refs
        formats = map(
            Placement.format_for, self._executable.inputs, (refs.pure if refs else self._spec.program).in_avals
        )
        return self.in_tree.unflatten(list(formats)[len(refs.held) if refs else 0 :])

    @property
    def output_formats(self) -> Any:
        """The result, with the sharding and the layout of each array."""
        written = sum(self._spec.refs.written) if self._spec.refs else 0
        return self.out_tree.unflatten([place.format_for(aval) for aval, place in self._executable.outputs[written:]])

    @property
    def out_info(self) -> Any:
        """The result, with a `ShapeDtypeStruct` for each array that has its sharding and any chosen layout too."""
        targets = self.output_formats if self._spec.site.result_layouts else self.output_shardings
        return tree.map(lambda x, target: x.update(sharding=target), super().out_info, targets)

    @functools.cached_property
    def _described(self) -> Any:
        """jaxlib's executable with just the function's own arguments, so that its temporaries count as such."""
        spec = self._spec
        if not self._executable.workspace:
            return self._executable.xla
        return Executable(spec.lowering(spec.placement.platform), spec.options, spec.consumed).xla

    def as_text(self) -> str:
        """Returns the optimised HLO."""
        return "\n\n".join(module.to_string() for module in self._described.hlo_modules())

    def cost_analysis(self) -> dict[str, float]:
        """Returns XLA's estimate of "flops", "bytes accessed" and the like."""
        return self._described.cost_analysis()

    def memory_analysis(self) -> Any:
        """Returns `argument_size_in_bytes`, `output_size_in_bytes`, `temp_size_in_bytes` and more, as attributes."""
        return self._described.get_compiled_memory_stats()

    def runtime_executable(self) -> Any:
        """Returns jaxlib's executable."""
        return self._described


class JittedFunction:
    """The base of what `jit` returns. Unlike attributes, its methods do not pass to a wrapper by `functools.wraps`."""

    __slots__ = ("_jitted",)
    _jitted: Any

    def trace(self, /, *args: Any, **kwargs: Any) -> Traced:
        """Returns the function traced for these arguments, of which arrays may be `ShapeDtypeStruct`s."""
        return self._jitted.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """Returns the function as StableHLO for these arguments."""
        return self._jitted.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns the shapes and dtypes of the function's result for these arguments."""
        return self._jitted.eval_shape(*args, **kwargs)


@runtime_checkable
class Wrapped(Protocol):
    """What `jit` returns: a function that can also be taken through the stages."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def trace(self, *args: Any, **kwargs: Any) -> Traced: ...
    def lower(self, *args: Any, **kwargs: Any) -> Lowered: ...
