"""Recording a timeline, on the program's own initiative or on a viewer's."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mini_jax._sharding.devices import local_devices
from mini_jax._xla import profiling
from mini_jax.profiler import _perfetto


class _Recording(NamedTuple):
    session: Any
    log_dir: Path
    with_link: bool
    with_perfetto: bool


_lock = threading.Lock()
_recording: _Recording | None = None
_server: Any = None


def start_trace(
    log_dir: os.PathLike | str,
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    profiler_options: Any = None,
) -> None:
    """Starts recording Python calls and XLA's operations, until `stop_trace`. One trace runs at a time.

    Args:
        log_dir: The local folder to point TensorBoard at. Files go to `plugins/profile/<time>/` in it.
        create_perfetto_trace: Also writes `perfetto_trace.json.gz` there, with the names from `named_scope`.
        create_perfetto_link: Also prints a link to that trace in Perfetto, and waits until it is opened.
        profiler_options: A `ProfileOptions`, which chooses how much is recorded.
    """
    global _recording
    if "://" in os.fspath(log_dir):
        raise ValueError(f"start_trace writes to a local folder, not to {log_dir}; upload the trace afterwards.")
    with _lock:
        if _recording is not None:
            raise RuntimeError(f"A trace into {_recording.log_dir} is already running; call stop_trace first.")
        folder = Path(log_dir).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)  # Fails now rather than after the work.
        local_devices()  # An accelerator is recorded only if it has started.
        session = profiling.Session(profiler_options or profiling.Options())
        _recording = _Recording(session, folder, create_perfetto_link, create_perfetto_link or create_perfetto_trace)


def stop_trace() -> None:
    """Ends the trace and writes it. Work that is still running is cut off, so call `block_until_ready` first."""
    global _recording
    with _lock:
        recording, _recording = _recording, None
        if recording is None:
            raise RuntimeError("stop_trace: no trace is running; start_trace begins one.")
        recording.session.stop_and_export(str(recording.log_dir))
    if recording.with_perfetto:
        path = _perfetto.convert(recording.log_dir, local_devices()[0].client)
        if recording.with_link:
            _perfetto.offer(path)


@contextlib.contextmanager
def trace(
    log_dir: os.PathLike | str,
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    profiler_options: Any = None,
) -> Iterator[None]:
    """A context manager that records its block; see `start_trace`."""
    start_trace(log_dir, create_perfetto_link, create_perfetto_trace, profiler_options)
    try:
        yield
    finally:
        stop_trace()


def start_server(port: int, requires_backend: bool = True) -> Any:
    """Lets TensorBoard capture traces of this process, and returns the server.

    jaxlib's server listens on every network interface and asks for no password.
    """
    global _server
    if not isinstance(port, int) or not 0 <= port < 2**16:
        raise ValueError(f"start_server takes a port from 0 to 65535, not {port!r}.")
    with _lock:
        if _server is not None:
            raise ValueError("A profiler server is already running; call stop_server first.")
        if requires_backend:
            local_devices()
        _server = profiling.serve(port)
        return _server


def stop_server() -> None:
    """Stops the server, as soon as the caller too has let go of what `start_server` returned."""
    global _server
    with _lock:
        if _server is None:
            raise ValueError("stop_server: no profiler server is running.")
        _server = None


def register_subprocess(pid: int, port: int) -> Callable[[], None]:
    """Merges into this process's traces those of another, whose `start_server` listens on `port`.

    That lasts until the returned function is called or freed.
    """
    return profiling.add_subprocess(pid, port)
