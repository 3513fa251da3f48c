"""Finding fake plugin packages, and starting them through a stand-in for jaxlib's loader."""

import os
import sys
import types
from unittest import mock

import pytest
from jaxlib import _profiler, xla_client

import mini_jax as jax
from mini_jax._backend import disk_cache
from mini_jax._base import config
from mini_jax._xla import JAXLIB_VERSION, clients, cluster, compiler, discovery, plugins

EXTENSION = """
def register_custom_type(*args): pass
def register_custom_call_target(*args): pass
def ffi_types(): return {}
def ffi_handlers(): return {"xla_ffi_python_gpu_callback": "handler"}
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Returns a function that writes a file into the only place where packages are looked for."""

    def write(name, text=""):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(discovery, "_package_folders", lambda name: list(tmp_path.glob(name)))
    monkeypatch.setattr(discovery, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(discovery, "_NVIDIA_DEVICES", [tmp_path / "nvidiactl"])
    with mock.patch.dict(os.environ):
        for name in (
            "TPU_LIBRARY_PATH",
            "PJRT_NAMES_AND_LIBRARY_PATHS",
            "CUDA_ROOT",
            "LIBTPU_INIT_ARGS",
            "TPU_SKIP_MDS_QUERY",
        ):
            os.environ.pop(name, None)
        yield write
    for name in [name for name in sys.modules if name.startswith(("jax_cuda", "jax_rocm"))]:
        del sys.modules[name]


@pytest.fixture
def loader(monkeypatch):
    """Records what jaxlib is asked to do, and loads nothing."""
    calls = mock.Mock()
    calls.pjrt_plugin_loaded.side_effect = lambda name: calls.load_pjrt_plugin_dynamically.called
    calls.pjrt_plugin_initialized.side_effect = lambda name: calls.initialize_pjrt_plugin.called
    names = """pjrt_plugin_loaded pjrt_plugin_initialized load_pjrt_plugin_dynamically initialize_pjrt_plugin
        make_c_api_client register_custom_type_handler register_custom_call_handler register_custom_call_target"""
    for name in names.split():
        monkeypatch.setattr(xla_client, name, getattr(calls, name))
    monkeypatch.setattr(_profiler, "register_plugin_profiler", calls.register_plugin_profiler)
    monkeypatch.setattr(plugins, "_apis", [])
    monkeypatch.setattr(plugins, "_wanting_apis", [])
    return calls


def install_gpu(install, release, version=JAXLIB_VERSION):
    platform = release.rstrip("0123456789")
    install(f"jax_plugins/xla_{release}/__init__.py", "raise AssertionError('This would import jax.')")
    install(f"jax_{release}_plugin/version.py", f"__version__ = {version!r}")
    install(f"jax_{release}_plugin/{platform}_plugin_extension.py", EXTENSION)
    return install(f"jax_plugins/xla_{release}/xla_{platform}_plugin.so")


@pytest.mark.parametrize(("newer", "chosen"), [(f"{JAXLIB_VERSION}.dev1+local", "cuda13"), ("0.1.0", "cuda12")])
def test_the_newest_cuda_that_fits_jaxlib_is_chosen(install, newer, chosen):
    install_gpu(install, "cuda12")
    install_gpu(install, "cuda13", newer)
    assert discovery.plugins()["cuda"].release == chosen


def test_two_releases_of_cuda_do_not_mix(install):
    shared = install("nvidia/cudnn/lib/libcudnn.so.9")
    older = [install(f"nvidia/{name}.so.12") for name in ("cuda_runtime/lib/libcudart", "cublas/lib/libcublas")]
    newer = [install(f"nvidia/cu13/lib/lib{name}.so.13") for name in ("cudart", "cublas")]
    for release, libraries, toolkit in ("cuda12", older, "cuda_nvcc"), ("cuda13", newer, "cu13"):
        assert discovery.cuda_libraries(release) == [*libraries, shared]
        assert discovery.cuda_toolkit(release) is None
        ptxas = install(f"nvidia/{toolkit}/bin/ptxas")
        assert discovery.cuda_toolkit(release) == str(ptxas.parent.parent)


def test_the_order_of_preference(install):
    install("jax_plugins/abacus_plugin/pjrt_plugin_abacus.dylib")
    install("jax_plugins/empty/__init__.py")
    install_gpu(install, "rocm7", "0.1.0")
    install("libtpu/libtpu.so")
    os.environ["PJRT_NAMES_AND_LIBRARY_PATHS"] = "Own:/opt/own.so, "
    assert list(discovery.plugins()) == ["own", "tpu", "rocm", "abacus"]
    os.environ["PJRT_NAMES_AND_LIBRARY_PATHS"] = "own.so"
    with pytest.raises(RuntimeError, match="name:path"):
        discovery.plugins()


@pytest.mark.parametrize(("release", "platform", "name"), [("cuda12", "cuda", "cuda"), ("rocm7", "rocm", "ROCM")])
def test_starting_a_gpu(install, loader, release, platform, name):
    library, told = install_gpu(install, release), []
    install("nvidia/cublas/lib/libcublas.so.12", "damaged, which is for XLA to report")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    plugins.for_each(told.append)
    loader.make_c_api_client.side_effect = [RuntimeError("busy"), "client"]
    with pytest.raises(RuntimeError, match="busy"):
        plugins.start(platform)
    assert plugins.start(platform) == "client"
    loader.load_pjrt_plugin_dynamically.assert_called_once_with(platform, str(library))
    loader.register_plugin_profiler.assert_called_once_with(*told)
    assert loader.register_custom_call_target.call_args.kwargs["platform"] == platform.upper()
    options = loader.make_c_api_client.call_args.args[1]
    assert (options["platform_name"], options["preallocate"]) == (name, False)


@pytest.mark.parametrize(("number", "kind"), [("0x0063", "0x088000"), ("0x0fff", "0xff0000")])
def test_starting_a_tpu(install, loader, number, kind):
    library = install("libtpu/libtpu.so")
    for field, value in {"vendor": "0x1ae0", "device": number, "class": kind}.items():
        install(f"pci/0000:00:04.0/{field}", f"{value}\n")
    plugins.start("tpu")
    loader.load_pjrt_plugin_dynamically.assert_called_once_with("tpu", str(library))
    loader.make_c_api_client.assert_called_once_with("tpu", {}, None)
    assert "launch_barrier=true" in os.environ["LIBTPU_INIT_ARGS"] and "TPU_SKIP_MDS_QUERY" not in os.environ
    loader.make_c_api_client.side_effect = RuntimeError("the chips are in use")
    with pytest.raises(RuntimeError, match=r"in use.*JAX_PLATFORMS=cpu"):
        clients.choose_default([])


def test_a_tpu_that_is_asked_for_is_tried_without_a_metadata_server(install, loader):
    install("libtpu/libtpu.so")
    seen = []
    loader.load_pjrt_plugin_dynamically.side_effect = lambda *_: seen.append(os.environ["TPU_SKIP_MDS_QUERY"])
    assert plugins.start("tpu") is loader.make_c_api_client.return_value and seen == ["1"]


@pytest.mark.parametrize(
    ("jaxlib", "libtpu", "fits"),
    [((0, 10, 2), "0.0.42.1", True), ((0, 10, 2), "0.0.53", False), ((0, 12, 1), "0.0.48", False),
     ((0, 11, 0), "0.0.45", True), ((0, 11, 0), "0.0.49", False), ((0, 12, 2), "0.0.55", True)],
)  # fmt: skip
def test_libtpu_must_fit_jaxlib(install, loader, monkeypatch, jaxlib, libtpu, fits):
    library = install("libtpu/libtpu.so")
    install(f"libtpu-{libtpu}.dist-info/METADATA", f"Name: libtpu\nVersion: {libtpu}\n")
    monkeypatch.setattr(discovery, "JAXLIB_RELEASE", jaxlib)
    if not fits:
        with pytest.raises(RuntimeError, match=f"libtpu {libtpu} does not fit"):
            plugins.start("tpu")
        os.environ["TPU_LIBRARY_PATH"] = str(library)
    plugins.start("tpu")
    loader.load_pjrt_plugin_dynamically.assert_called_once_with("tpu", str(library))


@pytest.mark.parametrize("asked_for", [None, "cpu"])
def test_processes_start_their_clients_together_and_in_one_order(monkeypatch, asked_for):
    monkeypatch.setattr(clients, "get", get := mock.Mock())
    monkeypatch.setattr(cluster, "current", object())
    monkeypatch.setattr("mini_jax._sharding.devices._default_platform", lambda: "cuda")
    jax.devices(asked_for)
    assert [call.args[0] for call in get.call_args_list[:2]] == ["cuda", "cpu"]


def test_the_real_jaxs_client_is_shared(install, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", types.SimpleNamespace(_backends={"tpu": "theirs"}))
    assert plugins.start("tpu") == "theirs"


def test_a_gpu_without_its_plugin_is_mentioned(install):
    assert clients.choose_default([]) == "cpu"
    install("nvidiactl")
    with pytest.warns(RuntimeWarning, match="extra cuda13"):
        assert clients.choose_default([]) == "cpu"


def fake_device(platform, number=0, version=""):
    client = types.SimpleNamespace(platform_version=version, device_count=lambda: 4)
    return types.SimpleNamespace(platform=platform, id=number, device_kind="chip", client=client)


def test_what_is_compiled_and_cached_for_an_accelerator(monkeypatch):
    monkeypatch.setattr(compiler, "watchers", [])
    tupled = [
        compiler._options((fake_device("tpu"),), {}, count).parameter_is_tupled_arguments for count in (2000, 2001)
    ]
    assert tupled == [False, True]
    assert compiler._options((fake_device("gpu"),), {}, 3000).env_option_overrides == []
    assert clients.platform_of(fake_device("gpu", version="PJRT C API\nrocm 70000")) == "rocm"
    devices = [fake_device("gpu"), fake_device("gpu", version="cuda 13"), fake_device("tpu"), fake_device("tpu", 1)]
    assert compiler.fingerprint(tuple(jax.devices())) is not None
    monkeypatch.setattr(compiler, "fingerprint", mock.Mock(side_effect=[1, 1, 1, 1, 2, 2]))
    assert len({disk_cache.key_for("program", (device,), {}) for device in devices + devices[:1] * 2}) == 5
    build = compiler._options((fake_device("tpu"),), {}, 1).executable_build_options
    assert (build.use_spmd_partitioning, build.memory_fitting_level) == (True, 29)


def test_the_compilers_effort_can_be_set():
    options = {"optimization_level": 19, "memory_fitting_level": 9}  # XLA's numbers for O1 and O0.
    assert compiler._options(jax.devices()[:1], options, 1).executable_build_options.optimization_level == 19
    assert jax.jit(abs, compiler_options=options)(-1) == 1


def test_the_effort_options_reach_the_compiler(monkeypatch):
    seen, make = [], compiler._options
    monkeypatch.setattr(compiler, "_options", lambda *args: seen.append(make(*args)) or seen[-1])
    with config.optimization_level("O1"), config.disable_most_optimizations(), config.memory_fitting_level("O0"):
        assert jax.jit(lambda x: x + 1, compiler_options={"memory_fitting_level": "O3"})(1) == 2
    build = seen[-1].executable_build_options
    assert (build.optimization_level, build.memory_fitting_level) == (19, 39)
    assert ("xla_backend_optimization_level", 0) in seen[-1].env_option_overrides
    with pytest.raises(ValueError, match="outermost jit"):
        jax.jit(lambda x: jax.jit(abs, compiler_options={"optimization_level": "O1"})(x))(1)
