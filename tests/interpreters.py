"""Interpreters as a user of JAX's extension API would write them."""

from mini_jax.extend import core
from mini_jax.extend import linear_util as lu

import mini_jax as jax


def equations(jaxpr):
    """Yields the equations at every depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def rebind(eqn, values):
    return eqn.primitive.bind(*values, **eqn.params)


def enter_calls(eqn, values):
    """Runs the inside of each `jit`, and rebuilds every other program from its equations."""
    if eqn.primitive.name == "jit":
        return interpret(eqn.params["jaxpr"], values, enter_calls)
    params = {name: _rebuilt(value) for name, value in eqn.params.items()}
    return eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(params))


def _rebuilt(value):
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rebuilt(value.jaxpr))
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[eqn.replace() for eqn in value.eqns])
    return tuple(map(_rebuilt, value)) if type(value) is tuple else value


def interpret(program, args, apply=rebind):
    env = dict(zip([*program.jaxpr.constvars, *program.jaxpr.invars], [*program.consts, *args], strict=True))

    def read(atom):
        return atom.val if isinstance(atom, core.Literal) else env[atom]

    for eqn in program.eqns:
        out = apply(eqn, list(map(read, eqn.invars)))
        env.update(zip(eqn.outvars, out if eqn.primitive.multiple_results else [out], strict=True))
    return list(map(read, program.jaxpr.outvars))


def interpreted(fun, apply=rebind):
    """Returns the function of arrays that gives the leaves of `fun`'s result by way of its program."""
    return lambda *args: interpret(jax.make_jaxpr(fun)(*args), args, apply)


class Boxed(jax.core.Tracer):
    def __init__(self, trace, value):
        super().__init__(trace, jax.typeof(value))
        self.value = value


class Recorder(jax.core.Trace):
    """Passes each operation on to its parent, and notes it."""

    def __init__(self, parent_trace, tag, seen):
        super().__init__()
        self.parent_trace, self.tag, self.seen = parent_trace, tag, seen

    def unbox(self, x):
        return x.value if isinstance(x, Boxed) and x._trace.tag is self.tag else x

    def forward(self, primitive, tracers, params):
        values = list(map(self.unbox, tracers))
        self.seen.append((primitive, list(map(jax.typeof, values)), params))
        out = primitive.bind_with_trace(self.parent_trace, values, list(map(jax.typeof, values)), params)
        return [Boxed(self, x) for x in out] if primitive.multiple_results else Boxed(self, out)

    process_primitive = forward


class DeepRecorder(Recorder):
    """Follows calls and custom rules too."""

    def process_primitive(self, primitive, tracers, params):
        if primitive is not core.primitives.jit_p:
            return self.forward(primitive, tracers, params)
        with core.set_current_trace(self):
            return core.jaxpr_as_fun(params["jaxpr"])(*tracers)

    def within(self, fun):
        return _within(fun, type(self), self.tag, _Identical(self.seen))

    def process_call(self, primitive, fun, tracers, params):
        return self.forward(primitive, tracers, params | {"subfuns": (self.within(fun),)})

    def process_custom_jvp_call(self, primitive, fun, jvp, tracers, **params):
        return self.forward(primitive, tracers, params | {"subfuns": tuple(map(self.within, (fun, jvp)))})

    def process_custom_vjp_call(self, primitive, fun, fwd, bwd, tracers, **params):
        return self.forward(primitive, tracers, params | {"subfuns": tuple(map(self.within, (fun, fwd, bwd)))})


class _Identical:
    def __init__(self, value):
        self.value = value


@lu.transformation2
def _within(fun, kind, tag, seen, *args):
    with core.take_current_trace() as parent:
        trace = kind(parent, tag, seen.value)
        with core.set_current_trace(trace):
            outputs = fun(*[Boxed(trace, x) if isinstance(x, jax.Array) else x for x in args])
        return list(map(trace.unbox, outputs))


def recorded(fun, seen=None, kind=DeepRecorder):
    """Returns the function of arrays that gives the leaves of `fun`'s result under a user's trace."""
    flat = lu.wrap_init(lambda *args: jax.tree.leaves(fun(*args)))
    return _within(flat, kind, core.TraceTag(), _Identical([] if seen is None else seen)).call_wrapped
