"""Exception classes, and the helpers that tie a message to the user's line."""

import importlib
import warnings
from typing import Any, TypeVar

from mini_jax._base import source

E = TypeVar("E", bound=BaseException)


def located(error: E, line: source.Source | None = None) -> E:
    """Adds the user's line to an error's message, once."""
    if not hasattr(error, "_user_line") and len(error.args) == 1 and isinstance(error.args[0], str):
        if (line := line or source.current()) is not None:
            error._user_line = where = source.describe(line)  # type: ignore[attr-defined]
            error.args = (f"{error.args[0]}\n  At {where}.",)
    return error


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a warning that points at the user's line."""
    warnings.warn(message, category, stacklevel=source.user_stacklevel())


_warned: dict[tuple, None] = {}


def warn_once(message: str, topic: str) -> None:
    """`warn`, once for each topic and line. Python's own rule is once for each text, and these hold values."""
    line = source.current()
    if (key := (topic, line and (line[0], *source.position(line)))) not in _warned:
        warn(message, RuntimeWarning)
        _warned[key] = None


def log(message: str) -> None:
    """Logs what an option has asked to be told, with the user's line."""
    logger = importlib.import_module("logging").getLogger("mini_jax")
    logger.warning("%s\n  At %s.", message, source.describe(source.current()))


class JAXTypeError(TypeError):
    """The base of the type errors that come from tracing."""

    def __reduce__(self) -> tuple:
        return Exception.__new__, (type(self), *self.args)


class JAXIndexError(IndexError):
    """The base of the index errors that come from tracing."""

    __reduce__ = JAXTypeError.__reduce__  # type: ignore[assignment]


def _explain(error: Exception, problem: str, tracer: Any, advice: str) -> None:
    error.args = ("\n  ".join(filter(None, [problem, tracer._origin(), advice])),)
    located(error)


class ConcretizationTypeError(JAXTypeError):
    """Python needed the value of an array that is only being traced."""

    def __init__(self, tracer: Any, context: str = "") -> None:
        _explain(self, f"A traced {tracer.aval} has no value yet. {context}".strip(), tracer, "")


class TracerBoolConversionError(ConcretizationTypeError):
    """`if`, `while`, `and`, `or` or `not` was applied to a traced array."""

    def __init__(self, tracer: Any) -> None:
        problem = f"Python cannot branch on a traced {tracer.aval}, which has no value yet."
        _explain(self, problem, tracer, "Choose with jnp.where or lax.cond, and loop with lax.while_loop.")


class TracerArrayConversionError(JAXTypeError):
    """A traced array was handed to NumPy."""

    def __init__(self, tracer: Any) -> None:
        advice = "Call the jnp function instead of NumPy's, and index jnp.asarray(table) rather than a NumPy table."
        _explain(self, f"A traced {tracer.aval} cannot become a NumPy array.", tracer, advice)


class TracerIntegerConversionError(JAXTypeError):
    """A traced array was used as a Python index, size or count."""

    def __init__(self, tracer: Any) -> None:
        advice = "Index an array rather than a list, and count with lax.fori_loop rather than range."
        _explain(self, f"A traced {tracer.aval} cannot serve as a Python integer.", tracer, advice)


class NonConcreteBooleanIndexError(JAXIndexError):
    """A traced mask was used where it would decide the shape of the result."""

    def __init__(self, tracer: Any) -> None:
        problem = f"Indexing with a traced mask of type {tracer.aval} would give a shape that depends on its values."
        _explain(self, problem, tracer, "Keep the shape with jnp.where(mask, x, fill), or use jnp.nonzero with size=.")


class DataDependentSizeError(ConcretizationTypeError, NonConcreteBooleanIndexError):
    """An array whose size depends on the data has met something that needs a fixed size."""

    __init__ = Exception.__init__  # type: ignore[assignment]


class UnexpectedTracerError(JAXTypeError):
    """A traced array was used after its transformation had ended."""


class KeyReuseError(JAXTypeError):
    """A random key was used twice while `jax_debug_key_reuse` was on."""


class JaxprTypeError(TypeError):
    """A program's equations do not fit together."""


class InconclusiveDimensionOperation(Exception):
    """A comparison of symbolic dimensions has no answer that holds for all their values."""


class TypePromotionError(ValueError):
    """Two dtypes have no common type that they may be converted to implicitly."""
