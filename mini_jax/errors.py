"""The exceptions that are particular to tracing and running programs."""

from mini_jax._base.errors import (
    ConcretizationTypeError,
    DataDependentSizeError,
    InconclusiveDimensionOperation,
    JAXIndexError,
    JaxprTypeError,
    JAXTypeError,
    KeyReuseError,
    NonConcreteBooleanIndexError,
    TracerArrayConversionError,
    TracerBoolConversionError,
    TracerIntegerConversionError,
    UnexpectedTracerError,
)
from mini_jax._xla import JaxRuntimeError
