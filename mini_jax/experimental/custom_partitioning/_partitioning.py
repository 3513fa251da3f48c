"""`custom_partitioning`: a function that XLA's partitioner asks Python to divide, once it knows the shardings."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter, Module, Value
from mini_jax._backend.lowering import Lowering
from mini_jax._backend.sites import Site, sharding_with_tiles
from mini_jax._base import config, errors
from mini_jax._base.tracebacks import api_boundary
from mini_jax._core import tree
from mini_jax._core.functions import Call, as_argnums, check_callable
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.staging import lift_tracers
from mini_jax._core.types import ShapedArray, ShapeDtypeStruct
from mini_jax._sharding.devices import placement_on
from mini_jax._sharding.mesh import Mesh
from mini_jax._sharding.partition_spec import PartitionSpec, axes_by_dim
from mini_jax._sharding.shardings import NamedSharding, check_fits
from mini_jax._staged.call import Staged, checked_as_plain_call, fused_p
from mini_jax._staged.spmd.manual import ManualRegion
from mini_jax._xla import buffers, compiler, partitioner
from mini_jax.experimental.custom_partitioning._rules import SdyShardingRule, as_rule, rule_text
from mini_jax.export._emitters import StandaloneEmitter


class _Definition(NamedTuple):
    """What `def_partition` was given."""

    partition: Callable
    rule: Any  # An `SdyShardingRule`, a function that makes one, or None.
    has_older_callbacks: bool


class _Use(NamedTuple):
    """One call of such a function, apart from its arrays."""

    title: str
    definition: _Definition
    static: tuple
    in_tree: Any  # Of the arguments that are not static.
    out_tree: Any
    names: tuple[str, ...]

    def named(self, program: ClosedJaxpr) -> list[dict[str, ShapedArray]]:
        """Returns the types of the arguments and of the results, by the names that the user knows."""
        results = tree.leaf_paths(self.out_tree, "result")
        return [dict(zip(self.names, program.in_avals)), dict(zip(results, program.out_avals))]

    def rule_for(self, program: ClosedJaxpr, mesh: Any) -> str:
        if callable(rule := self.definition.rule):
            sides = program.in_avals, program.out_avals
            rule = rule(*self.static, mesh, *[[compiler.parse_type(syntax.tensor_type(x)) for x in s] for s in sides])
            text, details = rule if isinstance(rule, tuple | list) and len(rule) == 2 else (rule, {})
            rule = as_rule(text, **details)
        return rule_text(rule, self.named(program), self.title)

    def __repr__(self) -> str:
        return self.title


class _Divider:
    """Answers the partitioner for one operation. It may be asked in another thread."""

    def __init__(self, use: _Use, program: ClosedJaxpr, module: Module) -> None:
        self.use, self.site, self.platform, self.failures = use, module.site, module.platform, module.failures
        (self.arguments, self.results), self.options = use.named(program), config.overrides()

    def __call__(self, operands: Sequence[Any], results: Sequence[Any]) -> tuple[str, list[Any], list[Any]]:
        outer = config.overrides()
        config.restore_overrides(self.options)
        try:
            return self._divided(operands, results)
        except Exception as error:
            self.failures.append(error)
            raise
        finally:
            config.restore_overrides(outer)

    def _proposal(self, layout: Any, aval: ShapedArray) -> ShapeDtypeStruct:
        """XLA would pad a dimension that its axes do not divide, so such a one is offered whole."""
        mesh, tiles = self.site.mesh, buffers.tiles_of(layout, self.site.size, aval.ndim)
        found = sharding_with_tiles(tiles, self.site._replace(inputs=()))
        splits = axes_by_dim(found.spec if found else PartitionSpec(), aval.ndim)
        spec = PartitionSpec(*[None if size % mesh._count(names) else names for size, names in zip(aval.shape, splits)])
        return ShapeDtypeStruct(aval.shape, aval.dtype, sharding=NamedSharding(mesh, spec))

    def _chosen(self, given: Any, treedef: Any, avals: dict[str, ShapedArray]) -> tuple[list[ShapedArray], list[Any]]:
        """Returns the type of each block, and XLA's sharding of each array, for shardings that `partition` returned."""
        title, blocks, layouts = self.use.title, [], []
        shardings = tree.broadcast_prefix(given, treedef, None, ("the shardings from partition", title))
        for sharding, (name, aval) in zip(shardings, avals.items(), strict=True):
            if not isinstance(sharding, NamedSharding) or sharding._devices != self.site.home.devices:
                raise ValueError(f"{title}: partition must give {name} a sharding on its mesh, not {sharding!r:.200}.")
            check_fits(sharding, aval.shape, f"{title}: {name}")
            blocks.append(ShapedArray(sharding.shard_shape(aval.shape), aval.dtype, aval.weak_type))
            layouts.append(
                buffers.hlo_sharding(sharding._counts(aval.storage.ndim), sharding._tiles(aval.storage.ndim))
            )
        return blocks, layouts

    def _divided(self, operands: Sequence[Any], results: Sequence[Any]) -> tuple[str, list[Any], list[Any]]:
        use, site = self.use, self.site
        arguments = use.in_tree.unflatten(map(self._proposal, operands, self.arguments.values()))
        result = use.out_tree.unflatten(map(self._proposal, results, self.results.values()))
        answer = use.definition.partition(*use.static, site.mesh, arguments, result)
        if (
            not isinstance(answer, tuple | list)
            or len(answer) != 4
            or getattr(answer[0], "_flat", ()) != site.home.devices
        ):
            raise TypeError(
                f"{use.title}: partition must return a mesh of the same devices, the function of blocks, the result's "
                f"shardings and the arguments', not {answer!r:.200}."
            )
        mesh, of_blocks, out_shardings, in_shardings = answer
        in_shardings = tuple(in_shardings) if isinstance(in_shardings, list) else in_shardings
        in_blocks, in_layouts = self._chosen(in_shardings, use.in_tree, self.arguments)
        out_blocks, out_layouts = self._chosen(out_shardings, use.out_tree, self.results)
        return self._text(mesh, of_blocks, in_blocks, out_blocks), in_layouts, out_layouts

    def _text(self, mesh: Mesh, fun: Callable, ins: list[ShapedArray], outs: list[ShapedArray]) -> str:
        """Returns the program that each device runs."""
        title, region = self.use.title, ManualRegion(mesh.abstract_mesh, mesh.axis_names, False)
        with region.entered():
            program = Call("custom_partitioning", fun, self.use.in_tree.unflatten(ins)).trace(ins)
        if len(outs) != len(program.out_avals) or not all(map(ShapedArray.matches, outs, program.out_avals)):
            wanted, found = (dict(zip(self.results, map(str, avals))) for avals in (outs, program.out_avals))
            raise ValueError(
                f"{title}: its shardings make the blocks {wanted}, but the function of blocks gives {found}."
            )
        emitter: Any = functools.partial(StandaloneEmitter, mesh=region.inner)
        alone = Site(placement_on(self.site.home.device, False))
        lowering = Lowering(program, "blocks", self.platform, keep_unused=True, emitter=emitter, site=alone)
        if lowering.callbacks or lowering.has_effects:
            raise NotImplementedError(f"{title}: the function of blocks cannot print, call back or have other effects.")
        return lowering.text


class _CustomPartitioning(Staged):
    """Transformations see only the function itself, so that the compiler partitions what they make of it."""

    propagates, checked = False, checked_as_plain_call

    def impl(self, *args: Any, jaxpr: ClosedJaxpr, use: _Use) -> list[Any]:
        return jaxpr(*args)

    def infer(self, *avals: ShapedArray, jaxpr: ClosedJaxpr, use: _Use) -> list[ShapedArray]:
        self.check_operands(avals, jaxpr.in_avals)
        return jaxpr.out_avals

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, use: _Use) -> tuple[Any, Any]:
        return self.bind(*primals, jaxpr=jaxpr, use=use), fused_p.jvp(primals, tangents, jaxpr=jaxpr, name=self.name)[1]

    def transpose(self, cotangents: Sequence[Any], *args: Any, jaxpr: ClosedJaxpr, use: _Use) -> Sequence[Any]:
        return fused_p.transpose(cotangents, *args, jaxpr=jaxpr, name=self.name)

    def batch_over(
        self, axis: Any, args: Sequence[Any], dims: Any, *, jaxpr: ClosedJaxpr, use: _Use
    ) -> tuple[Any, Any]:
        return fused_p.batch_over(axis, args, dims, jaxpr=jaxpr, name=self.name)

    def lower(self, emit: Emitter, out: Any, *operands: Value, jaxpr: ClosedJaxpr, use: _Use) -> list[Value]:
        module, definition = emit.module, use.definition
        has_empty = not all([aval.size for aval in (*jaxpr.in_avals, *out)])
        if not module.partitioned or not emit.mesh.empty or has_empty or not out:
            return emit.inline(jaxpr, operands)
        if definition.rule is None and definition.has_older_callbacks:
            raise NotImplementedError(
                f"{use.title} needs a sharding_rule in def_partition. The partitioner follows that, and never calls "
                "infer_sharding_from_operands or propagate_user_sharding."
            )
        module.inspectors.append(divider := _Divider(use, jaxpr, module))
        attributes = {
            "call_target_name": f'"{partitioner.TARGET}"',
            "backend_config": f'"{partitioner.offer(divider)}"',
        }
        if definition.rule is not None:
            attributes["sdy.sharding_rule"] = use.rule_for(jaxpr, module.site.mesh)
        return emit.op("stablehlo.custom_call", operands, out, attributes)


custom_partitioning_p = _CustomPartitioning("custom_partitioning")


class custom_partitioning:
    """Returns `fun` as an operation that the compiler divides among devices as `def_partition` says.

    On one device, eagerly and inside `shard_map`, it is just `fun`.
    """

    def __init__(self, fun: Callable, static_argnums: int | Sequence[int] = ()) -> None:
        check_callable(fun, "custom_partitioning")
        functools.update_wrapper(self, fun, updated=())
        self.fun, self.static_argnums = fun, as_argnums(static_argnums, "custom_partitioning: static_argnums")
        self._definition: _Definition | None = None

    def def_partition(
        self,
        partition: Callable,
        infer_sharding_from_operands: Callable | None = None,
        propagate_user_sharding: Callable | None = None,
        decode_shardings: bool = True,
        sharding_rule: Any = None,
        *,
        reduction_factors: Sequence[str] = (),
        need_replication_factors: Sequence[str] = (),
        permutation_factors: Sequence[str] = (),
        **factor_sizes: int,
    ) -> Callable:
        """Says how the function is divided. Each callback is given the static arguments first.

        Args:
            partition: Takes the mesh, and the arguments and the result as `ShapeDtypeStruct`s with the shardings that
                the compiler proposes. Returns the mesh, the function of each device's blocks, which may use
                collectives, and the shardings that it needs for the result and for the arguments.
            sharding_rule: How shardings spread through the function: text such as "i j, j k -> i k", with the keywords
                of `SdyShardingRule`; such an object; or a function that takes the mesh and the MLIR types of the
                arguments and of the results, and returns the object, the text, or the text and its keywords.
            infer_sharding_from_operands, propagate_user_sharding: The rule's form for XLA's older partitioner. It is an
                error to give them without a rule.
            decode_shardings: It can only be true: every sharding is a `NamedSharding`.
        """
        check_callable(partition, "def_partition")
        if not decode_shardings:
            raise NotImplementedError("def_partition gives every sharding as a NamedSharding; drop decode_shardings.")
        details = factor_sizes | {
            "reduction_factors": reduction_factors,
            "need_replication_factors": need_replication_factors,
            "permutation_factors": permutation_factors,
        }
        if any(details.values()) or not (sharding_rule is None or callable(sharding_rule)):
            sharding_rule = as_rule(sharding_rule, **details)
        self._definition = _Definition(
            partition, sharding_rule, bool(infer_sharding_from_operands or propagate_user_sharding)
        )
        return partition

    @api_boundary
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(self.fun).bind(*args, **kwargs)
        bound.apply_defaults()
        call = Call("custom_partitioning", self.fun, bound.args, bound.kwargs, self.static_argnums)
        if bound.kwargs:
            raise TypeError(f"{call.title} takes only arguments that have a position, unlike {list(bound.kwargs)}.")
        if self._definition is None:
            raise ValueError(f"{call.title} is called before its def_partition.")
        arrays = call.arrays()
        program, captured = lift_tracers(call.trace([x.aval for x in arrays]))
        if captured:
            raise errors.UnexpectedTracerError(
                f"{call.title} closes over a traced value or a ref; pass it an argument."
            )
        if program.effects:
            raise NotImplementedError(f"{call.title} cannot print, call back or have other effects.")
        static, in_tree = tuple(call.static.values()), call.in_tree.children()[0]
        use = _Use(call.title, self._definition, static, in_tree, call.out_tree, tuple(call.leaf_names()))
        if isinstance(use.definition.rule, SdyShardingRule):
            use.rule_for(program, None)  # Raises here, where the user's line is known.
        return call.out_tree.unflatten(custom_partitioning_p.bind(*arrays, jaxpr=program, use=use))
