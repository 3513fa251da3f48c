"""Source maps: the format, and what the passes map to."""

import json
import random
import re

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.experimental import source_mapper
from mini_jax.experimental.source_mapper import MappingsGenerator, SourceMap

PROGRAM = """\
def f(x, n):
    y = jnp.sin(x)
    for _ in range(n):
        y = jax.lax.cond(y[0, 0] > 0,
            lambda: jnp.tanh(y), lambda: y)
    return jnp.linalg.cholesky(y)
"""
FILE = 'my "mödel" loc(1).py'


def absolute(source_map):
    """Yields (generated line, column, source index, line, column)."""
    position = np.zeros(5, int)
    for number, line in enumerate(source_map.mappings):
        position[0] = 0
        for segment in line:
            position[: len(segment)] += segment
            yield (number, *position[: len(segment)].tolist())


def document(mappings, **fields):
    return json.dumps({"version": 3, "sources": ["a", "b"], "names": ["n"], "mappings": mappings, **fields})


@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        ("jaxpr", [r"\w+:\S+ = sin ", r"\w+:\S+ = tanh ", r"\w+:\S+ = cond", r".*cholesky"]),
        (
            "hlo:stable-hlo",
            [r'\S+ = "stablehlo.sine', r'\S+ = "stablehlo.tanh', r'\S+ = "stablehlo.(case|if)', ".*potrf"],
        ),
        ("hlo:original", [r".* sine\(", r".* tanh\(", r".* conditional\(", ".*potrf"]),
        ("hlo:optimized", [r".* sine\(", r".* tanh\(", r".* conditional\(", ".*potrf"]),
    ],
)
def test_each_pass_points_at_the_users_expression(name, patterns):
    scope = {"jax": jax, "jnp": jnp}
    exec(compile(PROGRAM, FILE, "exec"), scope)
    generate = source_mapper.generate_sourcemaps(
        jax.jit(scope["f"], static_argnums=1), source_mapper.filter_passes(name)
    )
    (dump,) = generate(jnp.eye(3), 1)
    assert (dump.pass_name, dump.source_map.sources) == (name, [FILE])
    assert SourceMap.from_json(dump.source_map.to_json()) == dump.source_map
    code, lines = dump.generated_code.split("\n"), PROGRAM.split("\n")
    pairs = [(code[at][start:], lines[line][column:]) for at, start, _, line, column in absolute(dump.source_map)]
    for pattern, expression in zip(patterns, ["jnp.sin(x)", "jnp.tanh(y)", "jax.lax.cond(", "jnp.linalg.cholesky(y)"]):
        origins = [origin for text, origin in pairs if re.match(pattern, text)]
        assert origins and all(origin.startswith(expression) for origin in origins)


def test_mlir_aliases_lead_to_the_innermost_call():
    text = """#loc1 = loc("outer.py":1:2)
  %0 = a {text = "loc(#loc1)"} loc(#loc3)
  %1 = b loc(unknown)
#loc2 = loc("inner.py":7:4 to :9)
#loc3 = loc("name"(callsite(#loc2 at #loc1)))"""
    found = source_mapper.create_mlir_sourcemap(text)
    assert (found.sources, list(absolute(found))) == (["inner.py"], [(1, 2, 0, 6, 4)])


def test_file_names_can_be_shortened():
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    try:
        (dump,) = source_mapper.generate_sourcemaps(lambda x: -x, source_mapper.filter_passes("jaxpr"))(1.0)
    finally:
        jax.config.update("jax_hlo_source_file_canonicalization_regex", None)
    assert dump.source_map.sources == ["test_source_mapper.py"]


def test_compile_with_env_restores_the_options():
    compiled = source_mapper.compile_with_env(lambda x: x + 1, (1.0,), {}, {"jax_enable_x64": True}, {})
    assert "f64" in compiled.as_text() and not jax.config.jax_enable_x64


def test_known_digits():
    found = SourceMap.from_json(document("gBCw+BC,CDDD;;+/////D", sourceRoot="src"))
    assert found.mappings == [[(16, 1, 1000, 1), (1, -1, -1, -1)], [], [(2**31 - 1,)]]
    assert found.sources == ["src/a", "src/b"]
    assert json.loads(found.to_json())["mappings"] == "gBCw+BC,CDDD;;+/////D"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "not JSON"),
        (b"\xff\xff\xff", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[3]", "version"),
        (document("", version=2), "version"),
        (document("", sections=[]), "Index maps"),
        (document(None), "must be strings"),
        (document("", sources="a"), "list of strings"),
        (document("A!"), "base64"),
        (document("AAAg"), "middle of a number"),
        (document("/" * 100_000), "32 bits"),
        (document("AA"), "2 numbers"),
        (document("A,,A"), "0 numbers"),
        (document("A;AEAA"), "Line 2 .* source index 2"),
        (document("AADA"), "line -1"),
        (document("AAAAC"), "name index 1"),
    ],
    ids=range(16),
)
def test_a_damaged_map_says_what_is_wrong(text, reason):
    with pytest.raises(ValueError, match=reason):
        SourceMap.from_json(text)


def fuzz(seed):
    """A random map survives being written and read. Damaged, it is refused or else is a sound map itself."""
    rng, generator, expected = random.Random(seed), MappingsGenerator(), []
    for line in range(rng.randint(1, 4)):
        generator.new_group()
        for _ in range(rng.randrange(4)):
            column, row, start = (rng.getrandbits(rng.randint(1, 31)) for _ in range(3))
            segment = (column, rng.randrange(2), row, start, 0)[: rng.choice([1, 4, 5])]
            generator.new_segment(*segment)
            expected.append((line, *segment))
    text = SourceMap(3, ["a", "b"], [], ["n"], generator.mappings()).to_json()
    assert list(absolute(SourceMap.from_json(text))) == expected
    fields = json.loads(text)
    fields[rng.choice([*fields, "sourceRoot"])] = rng.choice([None, 3, 3.0, "A", [], [None], [1], {}, [[]], True])
    damaged = bytearray(text.encode())
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(damaged))
        damaged[at : at + rng.randrange(3)] = rng.choice([b"", rng.randbytes(1), *(bytes([c]) for c in b'ADg/,;"[')])
    for attempt in (json.dumps(fields), bytes(damaged)):
        try:
            found = SourceMap.from_json(attempt)
        except ValueError as error:
            assert "map" in str(error)
        else:
            assert SourceMap.from_json(found.to_json()) == found


def test_random_maps(scale):
    for seed in range(scale(500, 500_000)):
        fuzz(seed)
