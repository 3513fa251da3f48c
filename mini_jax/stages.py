"""The classes of ahead-of-time compilation: `jit(f).trace(x).lower().compile()`."""

from mini_jax._staged.jit.stages import ArgInfo, Compiled, CompilerOptions, Lowered, Traced, Wrapped
