"""Compiling StableHLO text, and running and storing the result."""

import functools
import importlib
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxlib import _jax

from mini_jax._xla import JAXLIB_VERSION, channels, cpu_options, described, kernels, plugins

_MOST_TPU_ARGUMENTS = 2000  # More are passed as one tuple.
# Options that are fields rather than flags. Newer jaxlibs have only the levels.
_EFFORTS = {"exec_time_optimization_effort", "memory_fitting_effort", "optimization_level", "memory_fitting_level"}
_LEVELS = {"UNKNOWN": 0, "O0": 9, "O1": 19, "O2": 29, "O3": 39}

_executions = itertools.count(1)
# Each is called with the client before a program is compiled or loaded for it.
watchers: list[Callable[[Any], None]] = []


def _effort(name: str, value: Any) -> Any:
    """Returns XLA's number for the value of one of `_EFFORTS`."""
    if not hasattr(_jax.ExecutableBuildOptions, name):
        raise ValueError(f"jaxlib {JAXLIB_VERSION} has no {name}; set optimization_level or memory_fitting_level.")
    if name.endswith("_effort"):
        return float(value)
    if (level := _LEVELS.get(getattr(value, "name", value), value)) not in _LEVELS.values():
        raise ValueError(f"The compiler option {name} is one of {', '.join(_LEVELS)}, not {value!r}.")
    return level


def _options(devices: tuple, overrides: Mapping[str, Any], arguments: int) -> Any:
    device = devices[0]
    for watcher in watchers:
        watcher(device.client)
    options = cpu_options.new_options() if device.platform == "cpu" else _jax.CompileOptions()
    options.device_assignment = _jax.DeviceAssignment.create(np.array([[each.id for each in devices]]))
    build, is_accelerator = options.executable_build_options, device.platform != "cpu"
    if len(devices) > 1 or is_accelerator:  # Plugins are tested with these on, even for one device.
        build.use_spmd_partitioning = build.use_shardy_partitioner = True
    if len(devices) > 1:
        options.num_partitions, build.allow_spmd_sharding_propagation_to_output = len(devices), [True]
    if is_accelerator:
        build.memory_fitting_level = _LEVELS["O2"]
    if device.platform == "gpu" and (toolkit := plugins.cuda_toolkit()):
        build.debug_options.xla_gpu_cuda_data_dir = toolkit
    if device.platform == "tpu":
        options.parameter_is_tupled_arguments = arguments > _MOST_TPU_ARGUMENTS
        options.profile_version = -1  # Looks for no recorded profile to guide the compiler.
    if device.platform == "gpu" and described.is_described(device):  # CUB asks a real GPU how much memory it needs.
        overrides = {"xla_gpu_enable_cub_radix_sort": False, **overrides}
    for name in overrides.keys() & _EFFORTS:
        setattr(build, name, _effort(name, overrides[name]))
    options.env_option_overrides = [(name, value) for name, value in overrides.items() if name not in _EFFORTS]
    return options


def new_mlir_context() -> Any:
    # Imported late: the MLIR bindings take 50 ms, and plain compilation needs none of them.
    ir = importlib.import_module("jaxlib.mlir.ir")
    registry, context = ir.DialectRegistry(), ir.Context()
    importlib.import_module("jaxlib.mlir._mlir_libs._jax_mlir_ext").register_dialects(registry)
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    for dialect in ("stablehlo", "chlo", "sdy"):
        importlib.import_module(f"jaxlib.mlir.dialects.{dialect}").register_dialect(context)
    importlib.import_module("jaxlib.mlir._mlir_libs._mlirHlo").register_mhlo_dialect(context)
    return context


mlir_context = functools.cache(new_mlir_context)


def parse(text: str) -> Any:
    """Returns the verified MLIR module for a program's text."""
    return importlib.import_module("jaxlib.mlir.ir").Module.parse(text, mlir_context())


def parse_type(text: str) -> Any:
    return importlib.import_module("jaxlib.mlir.ir").Type.parse(text, mlir_context())


def to_hlo(text: str) -> Any:
    """Returns a program as an unoptimised XLA computation."""
    return _jax.mlir.mlir_module_to_xla_computation(text)


def estimate_cost(text: str, device: Any) -> dict[str, float]:
    return _jax.hlo_module_cost_analysis(device.client, to_hlo(text).as_hlo_module())


def _start(work: Callable[[], Any]) -> Callable[[], Any]:
    """Does `work` in a thread, and returns what waits for its result. A pool refuses once Python starts to exit."""
    future = importlib.import_module("concurrent.futures").Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run).start()
    except RuntimeError:  # There are no more threads to be had.
        return work
    return future.result


def compile_text(
    text: str,
    devices: tuple,
    overrides: Mapping[str, Any],
    callbacks: Sequence,
    arguments: int,
    meanwhile: Callable[[], Any] | None = None,
) -> Any:
    """Returns an executable. With `meanwhile`, XLA may work in another thread while this one calls that."""
    if devices[0].platform == "cpu":
        overrides = {**cpu_options.flags_for(text), **overrides}
    client, listed, options = devices[0].client, _jax.DeviceList(devices), _options(devices, overrides, arguments)
    if described.is_described(devices[0]):
        return client.compile(parse(text), listed, options)
    # The overload that takes text has no place for callbacks.
    given = (
        (parse(text), listed, options, channels.for_client(callbacks, client)) if callbacks else (text, listed, options)
    )
    if not meanwhile and not kernels.is_lapack_due():
        return client.compile_and_load(*given)
    wait = _start(functools.partial(client.compile_and_load, *given))
    try:
        kernels.start_lapack()
        if meanwhile:
            meanwhile()
    finally:
        executable = wait()
    return executable


def sharding_inspector(callback: Callable[[Any], None]) -> bytes:
    """Returns the configuration of an `InspectSharding` call, which is valid while `callback` is alive."""
    return _jax.encode_inspect_sharding_callback(callback)


def bytes_allocated(executable: Any) -> int:
    """Returns the memory that a call takes on each device, beyond its arguments."""
    stats = executable.get_compiled_memory_stats()
    return stats.output_size_in_bytes - stats.alias_size_in_bytes + stats.temp_size_in_bytes


@functools.cache
def fingerprint(devices: tuple) -> int | None:
    """Identifies accelerators with their wiring and their libraries, such as cuDNN, if the plugin describes those."""
    try:
        return _jax.get_topology_for_devices(list(devices)).fingerprint()
    except _jax.JaxRuntimeError:
        return None


def serialize(executable: Any, device: Any) -> bytes:
    return executable.serialize() if described.is_described(device) else device.client.serialize_executable(executable)


def deserialize(data: bytes, devices: tuple, overrides: Mapping[str, Any], callbacks: Sequence, arguments: int) -> Any:
    """Loads machine code. Damaged `data` can crash the process, so verify it first."""
    client, listed, options = devices[0].client, _jax.DeviceList(devices), _options(devices, overrides, arguments)
    kernels.start_lapack()
    return client.deserialize_executable(data, listed, options, channels.for_client(callbacks, client))


def _release_finished_calls() -> None:
    """jaxlib keeps a little of every call until it is told to let go."""
    if not next(_executions) % 256:
        _jax.collect_garbage()


def execute(executable: Any, buffers: Sequence[Any], handlers: Sequence[Callable]) -> list[Any]:
    _release_finished_calls()
    return executable.execute_sharded(buffers).consume_with_handlers(handlers)


def execute_with_effects(executable: Any, buffers: Sequence[Any], handlers: Sequence[Callable]) -> tuple[list, Any]:
    """Also returns an object whose `block_until_ready` waits for the program's side effects."""
    _release_finished_calls()
    results = executable.execute_sharded(buffers, with_tokens=True)
    done = results.consume_token()
    return results.consume_with_handlers(handlers), done
