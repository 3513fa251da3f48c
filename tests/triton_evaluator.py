"""Runs a function as it is lowered for CUDA, with each Triton kernel evaluated by NumPy.

The text is parsed and verified by jaxlib's own dialect. Steps run in shuffled order, results start as garbage, and what
is undefined on a GPU is an error: an address outside its array, a division by zero, a shift by the width, a float that
does not fit an integer, and two accesses to an element in one step, one of them a store, with no barrier between them.
"""

import functools
import importlib
import re

import ml_dtypes
import numpy as np
import scipy.special
from jaxlib.mlir import ir

import mini_jax as jax
from mini_jax._core.jaxpr import Literal
from mini_jax._core.primitive import Target
from mini_jax._passes.driver import Run, Scope
from mini_jax._passes.expansion import EXPANSION
from mini_jax._passes.splits import Splits
from mini_jax._staged.call import CallPrimitive

DTYPES = {"i1": bool, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
DTYPES |= {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
SPAN = 2**44  # A pointer is its array's number times this, plus half of it, plus its position.


def new_context(dialect):
    registry, made = ir.DialectRegistry(), ir.Context()
    importlib.import_module("jaxlib.mlir._mlir_libs._jax_mlir_ext").register_dialects(registry)
    made.append_dialect_registry(registry)
    dialect.register_dialect(made)
    made.load_all_available_dialects()
    return made


@functools.cache
def context():
    return new_context(importlib.import_module("jaxlib.triton.dialect"))


@functools.cache
def shape_and_dtype(text):
    """A pointer's type counts as that of what it points to."""
    *sizes, element = re.sub(r"tensor<|!tt\.ptr<|>", "", text).split("x")
    return tuple(map(int, sizes)), np.dtype(DTYPES[element])


def unsigned(x):
    return x.view(f"u{x.itemsize}")


def on_unsigned(fun):
    return lambda x, y: np.asarray(fun(unsigned(x), unsigned(y))).astype(x.dtype)


def divide(x, y):
    assert (y != 0).all()
    assert x.dtype.kind == "u" or not ((x == np.iinfo(x.dtype).min) & (y == -1)).any()
    return (x - np.fmod(x, y)) // y


def remainder(x, y):
    return x - divide(x, y) * y


def shift(fun):
    def checked(x, count):
        assert (unsigned(count) < 8 * x.itemsize).all()
        return fun(x, count)

    return checked


def extreme(fun, of_zeros):
    return lambda x, y: np.where((x == 0) & (y == 0), of_zeros(x, y), fun(x, y))


def to_integer(x, dtype):
    whole = np.trunc(x.astype(np.float64))
    assert ((whole >= np.iinfo(dtype).min) & (whole < float(np.iinfo(dtype).max + 1))).all()
    return whole.astype(dtype)


ARITHMETIC = {
    **dict.fromkeys(["addf", "addi"], np.add), **dict.fromkeys(["subf", "subi"], np.subtract),
    **dict.fromkeys(["mulf", "muli"], np.multiply), "divf": np.divide, "divsi": divide, "divui": on_unsigned(divide),
    "remsi": remainder, "remui": on_unsigned(remainder), "maxsi": np.maximum, "minsi": np.minimum,
    "maxui": on_unsigned(np.maximum), "minui": on_unsigned(np.minimum), "maximumf": extreme(np.maximum, np.add),
    "minimumf": extreme(np.minimum, lambda x, y: -(-x - y)), "andi": np.bitwise_and, "ori": np.bitwise_or,
    "xori": np.bitwise_xor, "shli": shift(np.left_shift), "shrsi": shift(np.right_shift),
    "shrui": on_unsigned(shift(np.right_shift)), "select": np.where,
    **dict.fromkeys(["extf", "truncf", "extsi", "trunci", "sitofp"], np.asarray), "extui": unsigned, "uitofp": unsigned,
}  # fmt: skip
ORDERS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
INTEGER_PREDICATES = "eq ne slt sle sgt sge ult ule ugt uge".split()
FLOAT_PREDICATES = {1: "eq", 2: "gt", 3: "ge", 4: "lt", 5: "le", 13: "ne"}
ATOMICS = [None, "andi", "ori", "xori", "addi", "addf", "maxsi", "minsi", "maxui", "minui", "exchange"]
LIBRARY = {
    "erf": scipy.special.erf, "erfc": scipy.special.erfc, "erfinv": scipy.special.erfinv, "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x), "popc": lambda x: np.bitwise_count(unsigned(x)),
    "round": lambda x: np.copysign(np.floor(np.abs(x.astype(np.longdouble)) + 0.5), x),
    "lgamma": scipy.special.gammaln,
    "clz": np.vectorize(lambda x, bits: bits - int(x).bit_length()),
}  # fmt: skip


def library_function(symbol, *xs):
    name = symbol.removeprefix("__nv_")
    suffix = {"float32": "f", "int64": "ll"}.get(xs[0].dtype.name, "")
    assert name.endswith(suffix)
    name = name.removesuffix(suffix)
    if name == "clz":
        return LIBRARY[name](unsigned(xs[0]), 8 * xs[0].itemsize)
    return (LIBRARY.get(name) or getattr(np, re.sub("^a", "arc", name)))(*xs)


class Operation:
    """An operation, read out of jaxlib's objects once."""

    def __init__(self, op):
        self.name, self.operands, self.results = op.name, list(op.operands), list(op.results)
        self.attributes = {name: op.attributes[name] for name in op.attributes}
        self.type = str(self.results[0].type) if self.results else ""
        blocks = [region.blocks[0] for region in op.regions if len(region.blocks)]
        self.regions = [(list(b.arguments), [Operation(inner.operation) for inner in b.operations]) for b in blocks]

    def __getitem__(self, name):
        return self.attributes[name].value


class Machine:
    def __init__(self, arrays, rng):
        self.arrays, self.rng, self.values = arrays, rng, {}
        self.step, self.touched = None, []

    def block(self, region, args):
        self.values.update(zip(region[0], args, strict=True))
        for op in region[1][:-1]:
            found = self.apply(op, *[self.values[x] for x in op.operands])
            if len(op.results) == 1 and not isinstance(found, list):
                found = [np.asarray(found).astype(np.int64 if "ptr" in op.type else shape_and_dtype(op.type)[1])]
            self.values.update(zip(op.results, found or [], strict=True))
        return [self.values[x] for x in region[1][-1].operands]

    def memory(self, pointers, mask, kind):
        """Returns an array, and the positions in it of the elements that the mask keeps."""
        number = int(pointers.flat[0]) // SPAN
        array, positions = (
            self.arrays[number],
            pointers[np.broadcast_to(mask, pointers.shape)] - number * SPAN - SPAN // 2,
        )
        assert ((positions >= 0) & (positions < array.size)).all(), "An address is outside its array."
        for other, earlier, before in self.touched:
            if other is array and (kind != earlier or kind == "store"):
                assert not np.isin(positions, before).any(), "Threads may race."
        self.touched.append((array, kind, positions))
        return array, positions

    def load(self, op, pointers, mask=np.True_, other=None):
        array, positions = self.memory(pointers, mask, "load")
        result = np.zeros(pointers.shape, array.dtype) if other is None else other.copy()
        result[np.broadcast_to(mask, pointers.shape)] = array[positions]
        return result

    def store(self, op, pointers, value, mask=np.True_):
        array, positions = self.memory(pointers, mask, "store")
        array[positions] = value[np.broadcast_to(mask, pointers.shape)]

    def atomically(self, update, pointers, mask, *values):
        array, positions = self.memory(pointers, mask, "atomic")
        array, lanes = array.view(values[0].dtype), np.flatnonzero(mask)
        old = np.full(pointers.shape, 77, array.dtype)
        for i in self.rng.permutation(len(lanes)):
            old.flat[lanes[i]] = held = array[positions[i]]
            array[positions[i]] = update(np.asarray(held), *[np.asarray(x.flat[lanes[i]]) for x in values])
        return old

    def atomic_rmw(self, op, pointers, value, mask):
        return self.atomically(
            ARITHMETIC.get(ATOMICS[op["atomic_rmw_op"]], lambda old, new: new), pointers, mask, value
        )

    def atomic_cas(self, op, pointers, *values):
        everywhere = np.ones(pointers.shape, bool)
        return self.atomically(
            lambda old, expected, new: np.where(old == expected, new, old), pointers, everywhere, *values
        )

    def reduce(self, op, x):
        x = np.moveaxis(x, op["axis"], 0)
        while len(x) > 1:
            (x,) = self.block(op.regions[0], [x[: len(x) // 2], x[len(x) // 2 :]])
        return x[0]

    def scan(self, op, x):
        assert not op["reverse"]
        x, distance = np.moveaxis(x, op["axis"], 0), 1
        while distance < len(x):
            x = np.concatenate([x[:distance], *self.block(op.regions[0], [x[:-distance], x[distance:]])])
            distance *= 2
        return np.moveaxis(x, 0, op["axis"])

    def apply(self, op, *xs):
        dialect, name = op.name.split(".")
        shape, dtype = shape_and_dtype(op.type) if op.type else (None, None)
        if dialect == "arith" and name in ARITHMETIC:
            return ARITHMETIC[name](*xs)
        match name:
            case "constant":
                return op["value"]
            case "cmpi":
                predicate = INTEGER_PREDICATES[op["predicate"]]
                return ORDERS[predicate[-2:]](*(map(unsigned, xs) if predicate[0] == "u" else xs))
            case "cmpf":
                return ORDERS[FLOAT_PREDICATES[op["predicate"]]](*xs)
            case "fptosi" | "fptoui":
                return to_integer(xs[0], dtype if name == "fptosi" else np.dtype(f"u{dtype.itemsize}"))
            case "extern_elementwise":
                return library_function(op["symbol"], *xs)
            case "bitcast":
                return xs[0] if "ptr" in op.type else xs[0].view(dtype)
            case "get_program_id":
                return self.step[op["axis"]]
            case "make_range":
                return np.arange(op["start"], op["end"])
            case "splat" | "broadcast":
                return np.broadcast_to(xs[0], shape)
            case "expand_dims" | "reshape":
                return xs[0].reshape(shape)
            case "trans":
                return xs[0].transpose(list(op.attributes["order"]))
            case "gather":
                assert (xs[1] >= 0).all()
                return np.take_along_axis(*xs, op["axis"])
            case "addptr":
                return xs[0] + xs[1]
            case "dot":
                return xs[0].astype(dtype) @ xs[1].astype(dtype) + xs[2]
            case "barrier":
                return self.touched.clear()
            case "if":
                return self.block(op.regions[0 if xs[0] else 1], [])
            case "for":
                state = list(xs[3:])
                for i in range(*map(int, xs[:3])):
                    state = self.block(op.regions[0], [np.asarray(i, xs[0].dtype), *state])
                return state
            case "while":
                while (found := self.block(op.regions[0], xs))[0]:
                    xs = self.block(op.regions[1], found[1:])
                return found[1:]
        return getattr(self, name)(op, *xs)


def call_kernel(params, operands, rng):
    attributes = dict(params["attributes"])
    assert attributes["call_target_name"] == '"__gpu$xla.gpu.triton"'
    config = ir.DictAttr(ir.Attribute.parse(attributes["mhlo.backend_config"], context()))
    module = ir.Module.parse(config["ir"].value, context())
    function = Operation(module.body.operations[0].operation)
    assert function["sym_name"] == config["name"].value
    inputs = [np.array(x).reshape(-1) for x in operands]
    outputs = [
        rng.integers(2, 100, aval.size * aval.dtype.itemsize, np.uint8).view(aval.dtype) for aval in params["results"]
    ]
    for result, operand in re.findall(
        r"indices = \[(\d*)\], operand_index = (\d+)", attributes.get("output_operand_aliases", "")
    ):
        outputs[int(result or 0)] = inputs[int(operand)]
    before = [x.tobytes() for x in inputs]
    views, arrays = {}, []
    for x, arg in zip(inputs + outputs, function.regions[0][0], strict=True):
        assert x.itemsize == (dtype := shape_and_dtype(str(arg.type))[1]).itemsize
        arrays.append(views.setdefault(id(x), x.view(dtype)))
    machine, grid = Machine(arrays, rng), [config[f"grid_{axis}"].value for axis in "xyz"]
    with np.errstate(all="ignore"):
        for machine.step in rng.permutation(list(np.ndindex(*grid))):
            machine.touched.clear()
            machine.block(function.regions[0], [np.asarray(i * SPAN + SPAN // 2) for i in range(len(arrays))])
    assert all(x.tobytes() == old or any(x is y for y in outputs) for x, old in zip(inputs, before))
    return [jax.numpy.asarray(x.reshape(aval.shape)) for x, aval in zip(outputs, params["results"])]


def evaluate(program, args, rng):
    jaxpr = program.jaxpr
    values = dict(zip(jaxpr.constvars + jaxpr.invars, [*program.consts, *args]))

    def read(atoms):
        return [atom.array() if type(atom) is Literal else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "stablehlo.custom_call":
            found = call_kernel(eqn.params, read(eqn.invars), rng)
        elif isinstance(eqn.primitive, CallPrimitive):
            found = evaluate(eqn.params["jaxpr"], read(eqn.invars), rng)
        else:
            found = eqn.primitive.bind(*read(eqn.invars), **eqn.params)
        values.update(zip(eqn.outvars, found if eqn.primitive.multiple_results else [found]))
    return read(jaxpr.outvars)


def as_on_cuda(fun, *args, seed=0):
    """Returns the leaves of `fun(*args)`."""
    program = Run([EXPANSION], Target("cuda")).rewrite(jax.make_jaxpr(fun)(*args), Scope(False), Splits())[0]
    return evaluate(program, [jax.numpy.asarray(x) for x in jax.tree.leaves(args)], np.random.default_rng(seed))
