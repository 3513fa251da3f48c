"""Random input for the shape parser and the file reader. `make test-scale` tries many."""

import contextlib
import hashlib
import itertools
import json

import numpy as np

import mini_jax as jax
from mini_jax import export
from mini_jax._ops.sizes.dimensions import evaluate, terms_of
from mini_jax.export import _container

PIECES = [*"ab_12 ,,()()[]+-*/%^.#'\"\\\né²٣\0", "...", "0", "64", "1e3", "0x1", "9" * 30, "mod(", "max(", "in", "if"]
ODD_VALUES = [None, True, -1, 0, 2**70, 1.5, "", "x", "key:x", "leaf", "c + 1", "object", [], [[]], ["b"], {}]
SPELLINGS = {
    "({} + {})": lambda x, y: x + y,
    "({} - {})": lambda x, y: x - y,
    "{}*{}": lambda x, y: x * y,
    "floordiv({}, {})": lambda x, y: x // y,
    "mod({}, {})": lambda x, y: x % y,
    "max({}, {})": max,
    "min({}, {})": min,
}
POINTS = [{"a": a, "b": b} for a, b in itertools.product((1, 2, 3, 4, 7, 12), repeat=2)]


def expression(rng, depth):
    """Returns the text of a size, and its value at each of the points."""
    if not depth:
        leaf = rng.choice(["a", "a", "b", -2, 1, 2, 2, 3, 4])
        return str(leaf), [point.get(leaf, leaf) for point in POINTS]
    (x, xs), (y, ys) = expression(rng, depth - 1), expression(rng, rng.choice([0, rng.randrange(depth)]))
    form = rng.choice(list(SPELLINGS)[:3] if 0 in ys else list(SPELLINGS))
    return form.format(x, y), list(map(SPELLINGS[form], xs, ys))


def try_a_shape(rng):
    """A size has the values and bounds that integers give, and any text is a ValueError or can be written back."""
    text, values = expression(rng, rng.randrange(1, 6))
    scope, points, constraints = export.SymbolicScope(), list(zip(POINTS, values)), []
    if rng.random() < 0.3:
        (other, others), relation = expression(rng, rng.randrange(3)), rng.choice([">=", "<=", "=="])
        bound = rng.choice(others)
        with contextlib.suppress(ValueError):  # Not every left side can be replaced.
            scope = export.SymbolicScope(constraints := [f"{other} {relation} {bound}"])
            kept = {">=": bound.__le__, "<=": bound.__ge__, "==": bound.__eq__}[relation]
            points = [point for point, value in zip(points, others) if kept(value)]
    (size,) = export.symbolic_shape(text, scope=scope)
    low, high = scope._prover.bounds(terms_of(size))
    for point, value in points:
        assert evaluate(terms_of(size), point) == value and low <= value <= high, (text, constraints, point)
    for _ in range(rng.randrange(1, 4)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(PIECES) + text[at + rng.randrange(3) :]
    try:
        shape = export.symbolic_shape(text, like=rng.choice([None, None, (None, 2)]))
    except ValueError:
        return
    assert str(export.symbolic_shape(str(shape))) == str(shape), text


def sample_file():
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("b, 2", constraints=["b >= 2"]), np.float32)
    whole = jax.NamedSharding(jax.sharding.AbstractMesh((1,), "x"), jax.P("x"))
    fun = jax.jit(lambda x, *, key: {"y": [x[1:] * 2, None], "key": key})
    return export.export(fun)(spec.update(sharding=whole), key=jax.random.key(0)).serialize(vjp_order=1)


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def try_a_file(rng, blob):
    """A file that is wrong inside, under a checksum that is right, is a ValueError or a usable export."""
    manifest, modules = _container.unpack(_container.verified(blob))
    if rng.random() < 0.7:
        places = list(_places(manifest))
        (node, key), (other, other_key) = rng.choice(places), rng.choice(places)
        node[key] = rng.choice([rng.choice(ODD_VALUES), json.loads(json.dumps(other[other_key]))])
        if rng.random() < 0.2:
            del node[key]
        body = _container.pack(manifest, modules)[:-32]
    else:
        body = blob[:-32]
        body[rng.randrange(len(body) - sum(map(len, modules)))] = rng.randrange(256)
    with contextlib.suppress(ValueError):
        loaded = export.deserialize(body + hashlib.sha256(body).digest())
        args, kwargs = loaded.in_tree.unflatten(loaded.in_avals)
        jax.eval_shape(loaded.call, *args, **kwargs)
        export.deserialize(loaded.serialize())
