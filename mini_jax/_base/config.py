"""Options: their `JAX_*` variables, `config.update` and context managers."""

import contextlib
import copy
import importlib
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

from mini_jax._xla import Device, Setting, clients

_TRUE, _FALSE = ("1", "true", "t", "yes", "y", "on"), ("0", "false", "f", "no", "n", "off")
_options: dict[str, "Option"] = {}
# The current mesh, which `_sharding/mesh.py` keeps.
ambient_mesh = Setting("mini_jax_mesh", None, include_in_jit_key=True)
# The frontend attributes of all that is compiled now, as pairs; see `experimental/_annotations.py`.
ambient_marks = Setting("mini_jax_marks", (), include_in_jit_key=True)
_program_options: list[Any] = [ambient_mesh]
_call_options: list[Any] = [ambient_mesh, ambient_marks]  # Those, and the ones that change only how a program is run.


class overriding(contextlib.ContextDecorator):
    """A context manager, or decorator, that gives settings other values in this thread."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self.values = values

    def _recreate_cm(self) -> "overriding":
        return copy.copy(self)

    def __enter__(self) -> None:
        self.previous = [setting.swap_local(value) for setting, value in self.values.items()]

    def __exit__(self, *exception: object) -> None:
        for setting, value in zip(self.values, self.previous):
            setting.set_local(value)


class Option(Setting):
    """One option. Read `.value`; call it for a context manager that sets it in this thread."""

    def __init__(
        self,
        name: str,
        default: Any,
        parse: Callable[[Any], Any],
        doc: str,
        affects_programs: bool = False,
        affects_calls: bool = False,
    ) -> None:
        super().__init__(f"mini_{name}", default, include_in_jit_key=affects_programs or affects_calls)
        self.option_name, self.__name__, self.__doc__, self._parse = name, name[4:], doc, parse
        self._unset = self.get_local()
        _options[name] = self
        if affects_programs:
            _program_options.append(self)
        if affects_programs or affects_calls:
            _call_options.append(self)
        self._text = ""
        self.read_environment()

    def read_environment(self) -> None:
        """Takes the value of the option's variable, if that has changed since it was last read."""
        variable, previous = self.option_name.upper(), self._text
        self._text = os.environ.get(variable, "").strip()
        if self._text not in ("", previous):
            self.update(self.validate(self._text, f"The environment variable {variable}"))

    def update(self, value: Any) -> None:
        self.set_global(self.validate(value))

    def validate(self, value: Any, subject: str = "") -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            raise ValueError(f"{subject or self.option_name} cannot be {value!r}: {error}.") from None

    def __call__(self, new_val: Any = True) -> overriding:
        return overriding({self: self.validate(new_val)})


class _AllGuards(Option):
    """Sets the transfer guard of each direction."""

    def update(self, value: Any) -> None:
        super().update(value)
        for option in transfer_guards.values():
            option.update(value)

    def __call__(self, new_val: Any = True) -> overriding:
        return overriding(dict.fromkeys([self, *transfer_guards.values()], self.validate(new_val)))


def boolean(value: Any) -> bool:
    word = str(value).lower()
    if word not in _TRUE + _FALSE:
        raise ValueError("it takes true or false (also 1, 0, yes, no, on, off)")
    return word in _TRUE


def one_of(*choices: str | None) -> Callable[[Any], str | None]:
    def parse(value: Any) -> str | None:
        for choice in choices:
            if str(getattr(value, "name", value)).lower() == str(choice).lower():
                return choice
        raise ValueError(f"it takes one of {', '.join(map(repr, choices))}")

    return parse


def number(kind: type) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        with contextlib.suppress(ValueError):
            return kind(str(value))
        with contextlib.suppress(ValueError):
            if float(str(value)).is_integer():  # Such as 5e9.
                return kind(float(str(value)))
        raise ValueError(f"it takes {'a whole' if kind is int else 'a'} number")

    return parse


def _effort(value: Any) -> float:
    if not -1 <= (effort := number(float)(value)) <= 1:
        raise ValueError("it takes a number from -1 to 1")
    return effort


def optional_text(value: Any) -> str | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise ValueError("it takes a string or None")
    return os.fspath(value) if value else None


def _device_or_platform(value: Any) -> Any:
    if value is None or isinstance(value, Device):
        return value
    if isinstance(value, str) and value.lower() in ("cpu", "gpu", "cuda", "rocm", "tpu"):
        return value.lower()
    raise ValueError("it takes a device from devices(), a platform's name, or None")


def _cpu_device_count(value: Any) -> int:
    count = number(int)(value)
    if count < 1 and count != -1:
        raise ValueError("it takes a positive number, or -1 for the default")
    if clients.any_started() and count != num_cpu_devices.value:
        raise RuntimeError("jax_num_cpu_devices must be set before the first array is made or device is listed.")
    return count


_PRECISIONS = """default high highest bfloat16 tensorfloat32 float32 ANY_F8_ANY_F8_F32 ANY_F8_ANY_F8_F32_FAST_ACCUM
    ANY_F8_ANY_F8_ANY ANY_F8_ANY_F8_ANY_FAST_ACCUM F16_F16_F16 F16_F16_F32 BF16_BF16_BF16 BF16_BF16_F32
    BF16_BF16_F32_X3 BF16_BF16_F32_X6 BF16_BF16_F32_X9 TF32_TF32_F32 TF32_TF32_F32_X3 F32_F32_F32 F64_F64_F64""".split()

# fmt: off
enable_x64 = Option(
    "jax_enable_x64", False, boolean, "Keeps 64-bit types instead of narrowing them to 32 bits.", True)
explicit_x64_dtypes = Option(
    "jax_explicit_x64_dtypes", "warn", one_of("warn", "error", "allow"),
    "What happens when a 64-bit dtype is asked for by name while x64 is off.", True)
disable_jit = Option(
    "jax_disable_jit", False, boolean, "Runs jitted functions and control flow as plain Python.", True)
numpy_dtype_promotion = Option(
    "jax_numpy_dtype_promotion", "standard", one_of("standard", "strict"),
    "With 'strict', only Python scalars and other weak values change dtype implicitly.", True)
numpy_rank_promotion = Option(
    "jax_numpy_rank_promotion", "allow", one_of("allow", "warn", "raise"),
    "What happens when arrays of different rank are broadcast together.", True)
default_matmul_precision = Option(
    "jax_default_matmul_precision", None, one_of(None, *_PRECISIONS),
    "The precision of products and convolutions that do not name one.", True)
default_device = Option(
    "jax_default_device", None, _device_or_platform, "Where arrays that name no device are placed.", True)
default_prng_impl = Option(
    "jax_default_prng_impl", "threefry2x32", one_of("threefry2x32", "rbg", "unsafe_rbg"),
    "The generator behind keys that do not name one.", True)
random_normal_mode = Option(
    "jax_random_normal_mode", "low", one_of("low", "high", "highest"), "The default mode of `random.normal`.", True)
auto_pcast = Option(
    "jax_auto_pcast", True, boolean, "Lets a value in shard_map come to vary without pcast.", True)
remove_size_one_mesh_axis_from_type = Option(
    "jax_remove_size_one_mesh_axis_from_type", False, boolean, "Leaves mesh axes of size 1 out of types.", True)
threefry_partitionable = Option(
    "jax_threefry_partitionable", True, boolean, "Chooses the threefry stream that can be sharded.", True)
legacy_prng_key = Option(
    "jax_legacy_prng_key", "allow", one_of("allow", "warn", "error"),
    "What happens when a raw uint32 array is used as a key.", True)
random_seed_offset = Option(
    "jax_random_seed_offset", 0, number(int), "Is added to every seed.", True)
debug_key_reuse = Option(
    "jax_debug_key_reuse", False, boolean, "Raises KeyReuseError where a random key is used a second time.", True)
high_dynamic_range_gumbel = Option(
    "jax_high_dynamic_range_gumbel", False, boolean, "Draws Gumbel noise with twice the bits by default.", True)
enable_checks = Option(
    "jax_enable_checks", False, boolean, "Type-checks each program after it is traced or transformed.")
check_tracer_leaks = Option(
    "jax_check_tracer_leaks", False, boolean, "Reports a tracer that outlives its transformation at once.", True)
check_static_indices = Option(
    "jax_check_static_indices", False, boolean, "Makes a Python integer that is out of bounds an IndexError.", True)
check_bounds = Option(
    "jax_check_bounds", False, boolean, "Makes an index out of bounds an IndexError, unless it has a mode.", True)
debug_nans = Option(
    "jax_debug_nans", False, boolean, "Raises FloatingPointError for the operation that makes a NaN.",
    affects_calls=True)
debug_infs = Option(
    "jax_debug_infs", False, boolean, "Raises FloatingPointError for the operation that makes an infinity.",
    affects_calls=True)
log_compiles = Option(
    "jax_log_compiles", False, boolean, "Logs each compilation, with its types and its duration.")
explain_cache_misses = Option(
    "jax_explain_cache_misses", False, boolean, "Logs why a function is traced or compiled again.")
print_passes = Option(
    "jax_print_passes", False, boolean, "Prints each program that is lowered, and again after each pass.", True)
optional_passes = Option(
    "jax_optional_passes", True, boolean, "Runs the passes that only make programs faster.", True)
no_tracing = Option(
    "jax_no_tracing", False, boolean, "Raises RuntimeError when a function would have to be traced.")
_guard_level = one_of(None, "allow", "log", "disallow", "log_explicit", "disallow_explicit")
transfer_guards = {
    direction: Option(
        f"jax_transfer_guard_{direction}", None, _guard_level,
        f"Logs or refuses implicit {direction.replace('_', '-')} transfers; with '_explicit', all.", affects_calls=True)
    for direction in ("host_to_device", "device_to_device", "device_to_host")}
transfer_guard_host_to_device, transfer_guard_device_to_device, transfer_guard_device_to_host = transfer_guards.values()
transfer_guard = _AllGuards(
    "jax_transfer_guard", None, _guard_level, "Logs or refuses implicit transfers; with '_explicit', all.")
mutable_array_checks = Option(
    "jax_mutable_array_checks", True, boolean, "Has no effect: aliased and returned refs are always refused.")
pallas_use_mosaic_gpu = Option(
    "jax_pallas_use_mosaic_gpu", True, boolean, "Has no effect: on a GPU, a native kernel is always Triton's.")
pallas_enable_debug_checks = Option(
    "jax_pallas_enable_debug_checks", False, boolean, "Makes pallas.debug_check test its condition.", True)
export_calling_convention_version = Option(
    "jax_export_calling_convention_version", 10, lambda value: int(str(one_of("9", "10")(value))),
    "The calling convention that new exports state. Both versions describe the same module.")
traceback_filtering = Option(
    "jax_traceback_filtering", "auto",
    one_of("auto", "off", "tracebackhide", "remove_frames", "quiet_remove_frames"),
    "How mini_jax's own frames are left out of tracebacks.")
hlo_source_file_canonicalization_regex = Option(
    "jax_hlo_source_file_canonicalization_regex", None, optional_text, "Is removed from file names in source maps.")
eager_on_host = Option(
    "jax_eager_on_host", True, boolean, "Runs small eager operations on the CPU with NumPy instead of compiling.")
platforms = Option(
    "jax_platforms", None, optional_text, "Platforms that must start, separated by commas; the first is the default.")
platform_name = Option(
    "jax_platform_name", None, optional_text, "The default platform; an older spelling of jax_platforms.")
num_cpu_devices = Option(
    "jax_num_cpu_devices", -1, _cpu_device_count, "How many devices the CPU is split into.")
cpu_enable_async_dispatch = Option(
    "jax_cpu_enable_async_dispatch", True, boolean, "Lets calls on the CPU return before their results are ready.")
_effort_level = one_of("UNKNOWN", "O0", "O1", "O2", "O3")
optimization_level = Option(
    "jax_optimization_level", "UNKNOWN", _effort_level, "How hard XLA works on a program's speed.")
memory_fitting_level = Option(
    "jax_memory_fitting_level", "O2", _effort_level, "How hard XLA works to fit a program in memory.")
exec_time_optimization_effort = Option(
    "jax_exec_time_optimization_effort", 0.0, _effort, "The older form of jax_optimization_level, from -1 to 1.")
memory_fitting_effort = Option(
    "jax_memory_fitting_effort", 0.0, _effort, "The older form of jax_memory_fitting_level, from -1 to 1.")
disable_most_optimizations = Option(
    "jax_disable_most_optimizations", False, boolean, "Compiles quickly, to slower machine code.")
compiler_enable_remat_pass = Option(
    "jax_compiler_enable_remat_pass", True, boolean, "Lets XLA compute values again when memory is short.")
mtls_cert_file = Option(
    "jax_mtls_cert_file", None, optional_text, "This process's certificate chain, for the coordinator.")
mtls_key_file = Option(
    "jax_mtls_key_file", None, optional_text, "The private key of that certificate.")
mtls_ca_file = Option(
    "jax_mtls_ca_file", None, optional_text, "The authorities that must have signed a peer's certificate.")
mtls_peer_uri_prefix = Option(
    "jax_mtls_peer_uri_prefix", None, optional_text, "How a URI in a peer's certificate must start.")
distributed_verify_secure_credentials = Option(
    "jax_distributed_verify_secure_credentials", False, boolean, "Refuses to join processes without mutual TLS.")
enable_compilation_cache = Option(
    "jax_enable_compilation_cache", True, boolean, "Keeps compiled programs on disk.")
compilation_cache_dir = Option(
    "jax_compilation_cache_dir", None, optional_text, "Holds the cache, in place of the user's cache folder.")
compilation_cache_max_size = Option(
    "jax_compilation_cache_max_size", 2**30, number(int), "The cache's size in bytes, or -1 for no limit.")
persistent_cache_min_compile_time_secs = Option(
    "jax_persistent_cache_min_compile_time_secs", 0.0, number(float), "Quicker compilations are not stored.")
persistent_cache_min_entry_size_bytes = Option(
    "jax_persistent_cache_min_entry_size_bytes", 0, number(int), "Smaller executables are not stored.")
# fmt: on


def watches_values() -> bool:
    """Whether results are searched for NaN or infinity."""
    return debug_nans.value or debug_infs.value


_value_of = operator.attrgetter("value")


def program_key() -> tuple:
    """Returns the values of the options that can change a traced program."""
    return tuple(map(_value_of, _program_options))


def program_option_names() -> list[str]:
    """Returns a name for each value in `program_key`."""
    return [getattr(option, "option_name", "mesh") for option in _program_options]


def read_environment() -> None:
    """Applies the `JAX_*` variables that have been set since mini_jax was imported."""
    for option in list(_options.values()):
        option.read_environment()


def leave_contexts() -> None:
    """Gives every option its global value again in this thread."""
    for option in _options.values():
        option.set_local(option._unset)


def overrides() -> list[Any]:
    """Returns this thread's own values, or their absence, for the options that can change a call."""
    return list(map(Setting.get_local, _call_options))


def restore_overrides(values: list[Any]) -> None:
    for option, value in zip(_call_options, values):
        option.set_local(value)


def _named(name: str) -> Option:
    if name not in _options:
        close = importlib.import_module("difflib").get_close_matches(name, _options, 1, 0.8)
        raise AttributeError(f"mini_jax has no option {name!r}." + "".join(f" Did you mean {c!r}?" for c in close))
    return _options[name]


class Config:
    """All options, as attributes: `config.jax_enable_x64`. Change one with `update`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return _named(name).value

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Options are not assigned; write config.update({name!r}, {value!r}).")

    def __dir__(self) -> list[str]:
        return [*object.__dir__(self), *_options]

    @property
    def values(self) -> dict[str, Any]:
        return {name: option.value for name, option in _options.items()}

    @property
    def x64_enabled(self) -> bool:
        return enable_x64.value

    def read(self, name: str) -> Any:
        return _named(name).value

    def update(self, name: str, val: Any) -> None:
        """Sets an option for every thread."""
        _named(name).update(val)

    def config_with_absl(self) -> None:
        """Defines an absl flag for each option, which takes effect once `absl.app.run` has parsed it."""
        flags = _define_absl_flags()
        importlib.import_module("absl.app").call_after_init(lambda: self._take(flags))

    def parse_flags_with_absl(self) -> None:
        """Defines the absl flags, and applies any `--jax_*` on the command line now."""
        flags = _define_absl_flags()
        argv = sys.argv
        ours = argv[1 : argv.index("--") if "--" in argv else None]
        flags(["", *(word for word in ours if word.startswith(("--jax_", "--nojax_")))], known_only=True)
        self._take(flags)

    def _take(self, flags: Any) -> None:
        for name in _options:
            if flags[name].present:
                self.update(name, flags[name].value)


def _define_absl_flags() -> Any:
    flags = importlib.import_module("absl.flags")
    for name, option in _options.items():
        if name not in flags.FLAGS:
            if isinstance(option.value, bool):
                flags.DEFINE_bool(name, option.value, option.__doc__)
            else:
                flags.DEFINE_string(name, None, option.__doc__)
    return flags.FLAGS


config = Config()
