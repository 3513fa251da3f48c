import re

import numpy as np
from support import marked_line

import mini_jax as mj
import mini_jax.numpy as jnp
from mini_jax import lax


def cells(view):
    return re.findall(r">(CPU [^<]*)<", view._repr_html_())


def test_a_program_folds_and_names_its_lines():
    def branch(x):
        return jnp.sin(x)  # here

    program = mj.make_jaxpr(mj.jit(lambda x: lax.cond(x > 0, branch, jnp.cos, x)))(1.0)
    for page in (program._repr_html_(), program.jaxpr._repr_html_()):
        assert page.count("<details") == page.count("</details>") == 3
        assert "return jnp.sin(x)" in page and marked_line(branch) in page


def test_names_stay_text():
    def f(x):
        return x + len("<script>")

    f.__name__ = name = '"><script>'
    mesh = mj.sharding.Mesh(mj.devices()[:2], name)
    for view in (mj.make_jaxpr(lambda x: mj.jit(f)(x))(1), mesh, mj.NamedSharding(mesh, mj.P(name))):
        assert "<script" not in view._repr_html_() and "&lt;script" in view._repr_html_()


def test_what_is_large_is_summarised():
    def long(*xs):
        x = xs[0] + np.arange(100_000.0)
        for _ in range(1500):
            x = -x
        return x

    page = mj.make_jaxpr(long)(*[1.0] * 50)._repr_html_()
    assert "100000 elements" in page and "38 more" in page and "more equations" in page and len(page) < 500_000


def test_devices_are_drawn_where_their_blocks_are():
    mesh = mj.sharding.Mesh(np.array(mj.devices()[:2])[::-1].reshape(1, 2, 1), ("a", "b", "c"))
    assert cells(mesh) == cells(mj.NamedSharding(mesh, mj.P(None, "b"))) == ["CPU 1", "CPU 0"]
    assert cells(mj.NamedSharding(mesh, mj.P())) == cells(mj.NamedSharding(mesh, mj.P("a"))) == ["CPU 0,1"]
    assert cells(jnp.ones(1).sharding) == ["CPU 0"]
    assert mj.NamedSharding(mesh.abstract_mesh, mj.P("b"))._repr_html_() is None
