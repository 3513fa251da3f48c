"""Attention and its first derivatives as single operations, whose form is chosen when the platform is known."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.util import cut, pick
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import JaxprEqn
from mini_jax._core.primitive import Op, Target
from mini_jax._core.propagation import Correspondence, Types, propagated
from mini_jax._core.types import ShapedArray, broadcast_shapes, is_static
from mini_jax._core.zeros import is_linear, is_nonzero, zero_for
from mini_jax._ops.families import Dims, batch_at, batch_size
from mini_jax._passes.driver import Apply, Node
from mini_jax._passes.padding import interpreter as padding
from mini_jax._passes.partitioning import PARTITIONING, on_blocks
from mini_jax._sharding.partition_spec import PartitionSpec
from mini_jax._staged.call import or_none
from mini_jax._transforms.jvp import jvp
from mini_jax._transforms.masks import folded
from mini_jax.nn._attention import cudnn, plain
from mini_jax.nn._attention.plain import Flags, Form

_SAVED = 3  # How many results of `attention_p` its derivatives take after the operands.


def _refuse_cudnn(form: Form, what: str) -> None:
    if form.cudnn_scale is not None:
        raise cudnn.refusal(f"has no {what}, only gradients")


def _is_for_cudnn(form: Form, target: Target, query: ShapedArray) -> bool:
    if form.cudnn_scale is not None:
        cudnn.check_target(target, query)
    return form.cudnn_scale is not None


def _seen_in_bias(x: plain.Operands, form: Form) -> Array | None:
    """Marks the elements of the bias that may count, with no array of `T` by `S` unless the operands have one."""
    if x.bias.shape[-2:] != x.shape[-2:]:
        x, form = x._replace(query_lengths=None), form._replace(before=None, after=None)
    if (visible := plain.seen(x, form)) is None:
        return None
    return folded(ops.broadcast_to(visible, broadcast_shapes([visible.shape, x.bias.shape])), x.bias.aval)


class _Family(Op):
    """An operation that takes the `Operands` that its `form` lists, then perhaps others, and works head by head."""

    multiple_results, propagates = True, False

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return range(out.ndim - (2 if position else 1))

    def batch(self, args: Sequence[Any], dims: Dims, *, form: Form, **params: Any) -> tuple[Any, Any]:
        # An operand that broadcasts stays shared, unless each example is to get a derivative of its own.
        size, varied = batch_size(args, dims), params.get("varied", (False,) * sum(form.given))
        shared = [i for i, flag in enumerate(varied) if i > 2 and not flag and dims[i] is None]
        args = [batch_at(x, dim, 1 if i in shared else size) for i, (x, dim) in enumerate(zip(args, dims))]
        results = self.bind(*args, form=form, **params)
        return results, [0] * len(results)


class _Attention(_Family):
    """The results of `plain.attend`. Those of a query beyond its sequence's length are unspecified."""

    def infer(self, *avals: ShapedArray, form: Form) -> list[ShapedArray]:
        x = form.split(avals)[0]
        out = ShapedArray((*x.shape[:-1], x.value.shape[-1]), x.value.dtype)
        out = propagated(out, avals, lambda position: self.map_dims(position, avals, out))
        return [out, *[out.update((*x.shape[:-1], 1), dtype=x.wide)] * 2]

    def legalizer(self, target: Target, out: Any, /, *avals: ShapedArray, form: Form) -> Callable:
        attend = cudnn.attend if _is_for_cudnn(form, target, avals[0]) else plain.attend
        return lambda out, *args, form: attend(form.split(args)[0], form)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, form: Form) -> tuple[Any, Any]:
        results, varied = self.bind(*primals, form=form), tuple(map(is_nonzero, tangents))
        x, changes = form.split(primals)[0], form.split(tangents)[0]
        if x.bias is not None and is_nonzero(changes.bias) and (counts := _seen_in_bias(x, form)) is not None:
            # As in the plain form, an infinite slope behind an unseen element of the bias must give no NaN.
            changes = changes._replace(bias=ops.select(counts, changes.bias, 0))
        tangent = tangent_p.bind(*primals, *results, *pick(varied, changes.present), form=form, varied=varied)
        return results, [*tangent, *map(zero_for, results[1:])]


class _Derivative(_Family):
    """A linear map in the operands that follow attention's operands and results.

    Those results only save work, so its own derivatives are those of the plain form, which does not read them.
    """

    def in_plain_form(self, x: plain.Operands, form: Form, varied: Flags, linear: Sequence[Array]) -> list[Array]:
        raise NotImplementedError

    def plainly(self, *args: Array, form: Form, varied: Flags) -> list[Array]:
        x, rest = form.split(args)
        return self.in_plain_form(x, form, varied, rest[_SAVED:])

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, form: Form, varied: Flags) -> tuple[Any, Any]:
        _refuse_cudnn(form, "second derivatives")
        return jvp(functools.partial(self.plainly, form=form, varied=varied), primals, tangents)


class _Tangent(_Derivative):
    def infer(self, *avals: ShapedArray, form: Form, varied: Flags) -> list[ShapedArray]:
        out = form.split(avals)[1][0]
        return [out.update(vma=out.vma.union(*[aval.vma for aval in avals]))]

    def in_plain_form(self, x: plain.Operands, form: Form, varied: Flags, linear: Sequence[Array]) -> list[Array]:
        _refuse_cudnn(form, "forward mode")
        return [plain.push_forward(x, form, varied, linear)]

    def expand(self, *args: Array, form: Form, varied: Flags) -> list[Array]:
        return self.plainly(*args, form=form, varied=varied)

    def transpose(self, cotangents: Sequence[Any], *args: Any, form: Form, varied: Flags) -> list[Any]:
        known, tangents = cut(args, len(varied) + _SAVED)
        wanted = tuple(map(bool, or_none(varied, list(map(is_linear, tangents)))))
        results = gradient_p.bind(*known, *cotangents, form=form, varied=wanted)
        return [None] * len(known) + or_none(pick(varied, wanted), results)


class _Gradient(_Derivative):
    def infer(self, *avals: ShapedArray, form: Form, varied: Flags) -> list[ShapedArray]:
        varying = frozenset().union(*[aval.vma for aval in avals])
        return [aval.update(vma=varying) for aval in pick(varied, avals)]

    def in_plain_form(self, x: plain.Operands, form: Form, varied: Flags, linear: Sequence[Array]) -> list[Array]:
        return plain.pull_back(x, form, varied, *linear)

    def legalizer(self, target: Target, out: Any, /, *avals: ShapedArray, form: Form, varied: Flags) -> Callable:
        pull_back = cudnn.pull_back if _is_for_cudnn(form, target, avals[0]) else self.plainly
        return lambda out, *args, **params: pull_back(*args, **params)

    def transpose(self, cotangents: Sequence[Any], *args: Any, form: Form, varied: Flags) -> list[Any]:
        tangents = map(ops.instantiate, cotangents)
        return [None] * (len(args) - 1) + tangent_p.bind(*args[:-1], *tangents, form=form, varied=varied)


attention_p, tangent_p, gradient_p = _Attention("attention"), _Tangent("attention_jvp"), _Gradient("attention_vjp")


@padding.rule(attention_p, gradient_p)
def pad_the_plain_form(padder: padding.Padding, eqn: JaxprEqn, *operands: padding.Padded) -> list[Array]:
    if eqn.params["form"].cudnn_scale is not None:
        raise padding.refusal(eqn, " if cuDNN computes it")
    return padding.by_legalizing(padder, eqn, *operands)


def _on_own_heads(*args: Any) -> list[Array]:
    """Repeats what several devices share so that each has its own, and adds up the gradients of the repeats."""
    *operands, primitive, params, mesh, splits, outs = args
    counts, spec = [*map(mesh._count, splits), 1, 1], PartitionSpec(*splits)

    def paired(shape: Sequence[int]) -> list[int]:
        return [n for size, count in zip(shape, counts) for n in (size, max(count // size, 1))]

    def repeated(x: Array) -> Array:
        sizes = paired(x.shape)
        repeats = ops.broadcast_in_dim(x, sizes, range(0, len(sizes), 2))
        return ops.reshape(repeats, list(map(max, x.shape, counts)))

    def summed(x: Array, out: ShapedArray) -> Array:
        return ops.reduce_sum(ops.reshape(x, paired(out.shape)), range(1, 2 * out.ndim, 2))

    operands = [x if math.prod(paired(x.shape)) == x.size else repeated(x) for x in operands]
    results = on_blocks(*operands, primitive, params, mesh, (spec,) * len(operands), (spec,) * len(outs))
    return [x if x.shape == out.shape else summed(x, out) for x, out in zip(results, outs)]


@PARTITIONING.rule(attention_p, gradient_p)
def attend_on_own_heads(node: Node) -> Any:
    """The partitioner can divide neither a kernel nor a loop over heads, so each device is given its own part."""
    mesh, is_cudnn = node.rewriter.splits.mesh, node.params["form"].cudnn_scale is not None
    if mesh is None or not (is_cudnn or node.target.platform == "cpu"):
        return None
    if not is_static(size := node.avals[0].size) or size == 0:
        return None
    every = [node.split(position) for position in range(len(node.avals))]
    if not is_cudnn and any(any(splits[-2:]) for splits in every):  # The plain form keeps a sequence divided.
        return None

    def fits(axis: int, count: int) -> bool:
        sizes = [aval.shape[axis] for aval in node.avals]
        return sizes[0] % count == 0 and all(size % count == 0 or count % size == 0 for size in sizes)

    likeliest = max([splits[:-2] for splits in every], key=lambda splits: sum(map(len, splits)))
    kept = tuple([names if fits(axis, mesh._count(names)) else () for axis, names in enumerate(likeliest)])
    static = node.primitive, tuple(node.params.items()), mesh.abstract_mesh, kept, tuple(node.out)
    return Apply(_on_own_heads, node.operands, static) if any(kept) else None
