"""Writing a kernel as the text of Triton's IR, which XLA compiles for NVIDIA's GPUs."""

from mini_jax.experimental.pallas._triton import accesses, control_flow, elementwise, products, reductions, shapes
from mini_jax.experimental.pallas._triton.kernel import NativeKernel, native_kernel
from mini_jax.experimental.pallas._triton.writer import NeedsLoop
