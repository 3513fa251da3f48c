import collections
import dataclasses
import functools
import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mini_jax import tree, tree_util

Point = collections.namedtuple("Point", "x y")


@tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    name: str = tree.static(default="dense")


@tree_util.register_pytree_node_class
@dataclasses.dataclass
class Box:
    content: object

    def tree_flatten(self):
        return [self.content], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def containers(children):
    keyed = st.dictionaries(st.sampled_from("abc"), children)
    return st.one_of(
        st.lists(children, max_size=3), st.tuples(children), keyed, keyed.map(collections.OrderedDict),
        keyed.map(lambda d: collections.defaultdict(int, d)), st.builds(Point, children, children),
        st.builds(Layer, children), st.builds(Box, children),
    )  # fmt: skip


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.recursive(st.integers() | st.none(), containers, max_leaves=8))
def test_trees_come_back_whole(value):
    leaves, treedef = tree.flatten(value)
    assert tree.unflatten(treedef, leaves) == tree.map(operator.add, value, tree.broadcast(0, value)) == value
    assert len({tree_util.keystr(path) for path, _ in tree.leaves_with_path(value)}) == len(leaves)
    assert tree.reduce(operator.add, value, 0) == sum(leaves)
    assert tree.reduce_associative(operator.add, value, identity=0) == sum(leaves)


def test_key_paths():
    ((path, _),) = tree.leaves_with_path({"a": [Layer(Point(None, 1))]})
    assert tree_util.keystr(path) == "['a'][0].weight.y"
    assert tree_util.keystr(path, simple=True, separator="/") == "a/0/weight/y"


def test_transpose_partial_and_pickle():
    rows = [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    assert tree.transpose(tree.structure([0, 0]), None, rows) == {"a": [1, 3], "b": [2, 4]}
    assert tree.map(lambda x: x + 1, tree_util.Partial(functools.partial(pow, 2), 3))() == 16
    treedef = tree.structure({"a": (1, None)})
    assert pickle.loads(pickle.dumps(treedef)) == treedef


def test_mistakes():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(RecursionError, match="contains itself"):
        tree.leaves(cycle)
    with pytest.raises(ValueError, match=r"at \['a'\].weight, the first has a list with 1 .* has a list with 2"):
        tree.map(operator.add, {"a": Layer([1])}, {"a": Layer([1, 2])})
    with pytest.raises(ValueError, match=r"Missing: \['b'\]"):
        tree_util.register_dataclass(dataclasses.make_dataclass("Pair", ["a", "b"]), ["a"], [])
