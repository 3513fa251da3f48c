"""Rules for compilation: `register_lowering(p, lower_fun(f))`."""

from mini_jax.compat._rules import lower_fun, register_lowering
from mini_jax.compat._unsupported import unsupported as _unsupported

emit_python_callback = _unsupported("mlir.emit_python_callback", "Lower to pure_callback with lower_fun.")
