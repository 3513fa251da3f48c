import numpy as np
import pytest

import mini_jax as mj
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax._debug import progress


@pytest.fixture
def bars(monkeypatch):
    made = []

    class Bar:
        def __init__(self, desc, total, **options):
            self.desc, self.total, self.n, self.updates, self.closed = desc, total, 0, 0, False
            made.append(self)

        def update(self, steps):
            self.n, self.updates = self.n + steps, self.updates + 1

        def close(self):
            self.closed = True

    monkeypatch.setattr(progress, "bar_class", lambda: Bar)
    yield made
    assert all(bar.closed and bar.n == bar.total and bar.updates <= 100 for bar in made)


def decay(rate, length=1234, **options):
    def step(carry, x):
        return carry * rate + x, carry

    last, ys = lax.scan(step, 1.0, jnp.linspace(0, 1, length), **options)
    return last + ys @ jnp.arange(length)


@pytest.mark.parametrize(
    ("wrap", "rate", "labels"),
    [
        (lambda f: f, 0.5, ["step"]),
        (mj.jit, 0.5, ["step"]),
        (mj.vmap, np.array([0.5, 0.2]), ["step"]),
        (lambda f: mj.jit(mj.grad(f)), 0.5, ["step", "step (backward)"]),
    ],
)
def test_one_bar_for_each_pass(bars, wrap, rate, labels):
    np.testing.assert_allclose(wrap(lambda r: decay(r, progress=True))(rate), wrap(decay)(rate), rtol=1e-5)
    mj.effects_barrier()
    assert [(bar.desc, bar.total) for bar in bars] == [(label, 1234) for label in labels]
    assert all(bar.updates > 90 for bar in bars)


@pytest.mark.parametrize(
    ("length", "unroll", "reverse"), [(0, 1, False), (1, 1, False), (5, True, True), (703, 4, True)]
)
def test_lengths_and_unrolling(bars, length, unroll, reverse):
    f = mj.jit(lambda r: decay(r, length, unroll=unroll, reverse=reverse, progress=True))
    for _ in range(2):
        np.testing.assert_allclose(f(0.5), decay(0.5, length, reverse=reverse), rtol=1e-5)
    mj.effects_barrier()
    assert [bar.total for bar in bars] == [length] * 2


def test_fori_loop_with_known_and_traced_bounds(bars):
    def total(w, n):
        return lax.fori_loop(2, n, lambda i, c: c + w * i, 0.0, progress=True)

    assert total(1.0, 300) == sum(range(2, 300)) == mj.jit(mj.grad(total))(1.0, 300)
    assert mj.vmap(total, (None, 0))(1.0, jnp.array([0, 5, 1001])).tolist() == [0, 9, sum(range(2, 1001))]
    mj.effects_barrier()
    assert [bar.total for bar in bars] == [298, 100, 100, 100]


def test_a_sharded_loop(bars):
    rates = mj.device_put(np.array([0.5, 0.2]), mj.NamedSharding(mj.sharding.Mesh(mj.devices()[:2], "d"), mj.P("d")))
    np.testing.assert_allclose(mj.vmap(lambda r: decay(r, progress=True))(rates), mj.vmap(decay)(rates), rtol=1e-5)
    mj.effects_barrier()
    assert len(bars) == 1


@pytest.mark.parametrize("as_python", [False, True])
def test_tqdm_draws_it(capsys, monkeypatch, as_python):
    monkeypatch.setattr(progress.bar_class(), "monitor_interval", 0)
    with mj.disable_jit(as_python):
        decay(0.5, 7, progress=True)
    mj.effects_barrier()
    assert "7/7" in capsys.readouterr().err


def test_without_it_the_program_has_no_callback():
    assert "callback" not in mj.jit(decay).lower(0.5).as_text()
