"""Causal flash attention as three Pallas kernels behind a `custom_vjp`, checked against `nn.dot_product_attention`.

The matrix of scores never exists whole: each grid step makes one block of it. The kernels handle one head, and `vmap`
adds grid axes for the batch and the heads.
"""

from typing import Any

import mini_jax
import mini_jax.numpy as mnp
from mini_jax import Array, Ref
from mini_jax.experimental import pallas as pl

BLOCK = 32


def rows(ref: Ref, block: Array, length: int) -> Array:
    """Reads a block of rows, with zeros for those past the end of the sequence, which hold NaN."""
    return mnp.where(block * BLOCK + mnp.arange(BLOCK)[:, None] < length, ref[...], 0)


def scores(q: Array, k: Array, i: Array, j: Array) -> Array:
    """Block `(i, j)` of the scaled scores, with -inf where a key comes after its query."""
    visible = i * BLOCK + mnp.arange(BLOCK)[:, None] >= j * BLOCK + mnp.arange(BLOCK)
    return mnp.where(visible, pl.dot(q, k, trans_b=True) * q.shape[1] ** -0.5, -mnp.inf)


def along(axis: int, width: int) -> pl.BlockSpec:
    """The block of rows that one axis of the grid chooses."""
    return pl.BlockSpec((BLOCK, width), lambda *ids: (ids[axis], 0))


def forward(q: Array, k: Array, v: Array) -> tuple[Array, tuple]:
    (length, width), steps = q.shape, pl.cdiv(len(q), BLOCK)

    def kernel(q_ref: Ref, k_ref: Ref, v_ref: Ref, out_ref: Ref, log_total_ref: Ref) -> None:
        i, j = pl.program_id(0), pl.program_id(1)

        @pl.when(j == 0)
        def start() -> None:
            out_ref[...], log_total_ref[...] = 0.0, -mnp.inf

        @pl.when(j <= i)  # The output blocks are visited for each j, and hold the softmax over the keys so far.
        def include_keys() -> None:
            logits = scores(rows(q_ref, i, length), rows(k_ref, j, length), i, j)
            before = log_total_ref[...]
            log_total_ref[...] = after = mnp.logaddexp(before, mini_jax.nn.logsumexp(logits, 1, keepdims=True))
            share = pl.dot(mnp.exp(logits - after), rows(v_ref, j, length))
            out_ref[...] = out_ref[...] * mnp.exp(before - after) + share

    out, log_total = pl.pallas_call(
        kernel,
        out_shape=[q, mini_jax.ShapeDtypeStruct((length, 1), q.dtype)],
        grid=(steps, steps),
        in_specs=[along(0, width), along(1, width), along(1, width)],
        out_specs=[along(0, width), along(0, 1)],
    )(q, k, v)
    return out, (q, k, v, out, log_total)


def backward(saved: tuple, d_out: Array) -> tuple[Array, Array, Array]:
    q, k, v, out, log_total = saved
    (length, width), steps = q.shape, pl.cdiv(len(q), BLOCK)

    def recompute(refs: Any, i: Array, j: Array) -> tuple[Array, ...]:
        """Returns the blocks of q, k and d_out, the attention weights, and the cotangent of `q @ k.T`."""
        q, d_out, log_total, expected = (rows(ref, i, length) for ref in refs[:4])
        k, v = (rows(ref, j, length) for ref in refs[4:])
        weights = mnp.exp(scores(q, k, i, j) - log_total)
        return q, k, d_out, weights, weights * (pl.dot(d_out, v, trans_b=True) - expected) * width**-0.5

    def queries_kernel(refs: Any, dq_ref: Ref) -> None:
        i, j = pl.program_id(0), pl.program_id(1)
        pl.when(j == 0)(lambda: dq_ref.set(0.0))

        @pl.when(j <= i)
        def include_keys() -> None:
            _, k, _, _, d_scores = recompute(refs, i, j)
            dq_ref[...] += pl.dot(d_scores, k)

    def keys_kernel(refs: Any, dk_ref: Ref, dv_ref: Ref) -> None:
        j, i = pl.program_id(0), pl.program_id(1)

        @pl.when(i == 0)
        def start() -> None:
            dk_ref[...], dv_ref[...] = 0.0, 0.0

        @pl.when(j <= i)
        def include_queries() -> None:
            q, _, d_out, weights, d_scores = recompute(refs, i, j)
            dk_ref[...] += pl.dot(d_scores, q, trans_a=True)
            dv_ref[...] += pl.dot(weights, d_out, trans_a=True)

    def run(kernel: Any, out_shape: list[Array], query_axis: int) -> tuple[Array, ...]:
        specs = [along(query_axis, size) for size in (width, width, 1, 1)] + [along(1 - query_axis, width)] * 2
        out_specs = [along(0, width)] * len(out_shape)
        call = pl.pallas_call(kernel, out_shape, grid=(steps, steps), in_specs=[specs], out_specs=out_specs)
        return call([q, d_out, log_total, (out * d_out).sum(1, keepdims=True), k, v])

    (dq,), (dk, dv) = run(queries_kernel, [q], 0), run(keys_kernel, [k, v], 1)
    return dq, dk, dv


@mini_jax.custom_vjp
def one_head(q: Array, k: Array, v: Array) -> Array:
    return forward(q, k, v)[0]


one_head.defvjp(forward, backward)
flash_attention = mini_jax.vmap(mini_jax.vmap(one_head, in_axes=1, out_axes=1))  # Of (batch, length, heads, width).


def main() -> None:
    # 100 positions do not fill the last block.
    q, k, v, cotangent = mini_jax.random.normal(mini_jax.random.key(0), (4, 2, 100, 3, 16))

    def value_and_gradients(attention: Any) -> tuple[Array, ...]:
        out, pull_back = mini_jax.vjp(attention, q, k, v)
        return out, *pull_back(cotangent)

    compiled = mini_jax.jit(value_and_gradients, static_argnums=0)
    plain = compiled(lambda q, k, v: mini_jax.nn.dot_product_attention(q, k, v, is_causal=True))
    for name, ours, theirs in zip(["output", "dq", "dk", "dv"], compiled(flash_attention), plain):
        print(f"{name:>6}: largest difference {abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
    main()
