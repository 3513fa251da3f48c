"""Recording where time and device memory go. See `docs/tools.md`."""

from mini_jax._xla.profiling import Data as ProfileData
from mini_jax._xla.profiling import Event as ProfileEvent
from mini_jax._xla.profiling import Line as ProfileLine
from mini_jax._xla.profiling import Options as ProfileOptions
from mini_jax._xla.profiling import Plane as ProfilePlane
from mini_jax.profiler._annotations import StepTraceAnnotation, TraceAnnotation, annotate_function
from mini_jax.profiler._memory import device_memory_profile, save_device_memory_profile
from mini_jax.profiler._traces import (
    ProfileSession,
    export_profile_data,
    register_subprocess,
    start_server,
    start_trace,
    stop_server,
    stop_trace,
    trace,
)
