"""Recording a timeline, on the program's own initiative or on a viewer's."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mini_jax._sharding.devices import local_devices
from mini_jax._xla import profiling
from mini_jax.profiler import _perfetto

_lock = threading.Lock()
_running: "ProfileSession | None" = None
_server: Any = None


def _folder(log_dir: os.PathLike | str) -> Path:
    if "://" in os.fspath(log_dir):
        raise ValueError(f"The profiler writes to a local folder, not to {log_dir}; upload the trace afterwards.")
    folder = Path(log_dir).expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class ProfileSession:
    """One recording of Python calls and XLA's operations, between `start` and `stop` or in a `with` block.

    One runs at a time. Afterwards `profile_data` holds what it recorded.

    Args:
        log_dir: The local folder to point TensorBoard at. Files go to `plugins/profile/<time>/` in it. Without one,
            nothing is written.
        create_perfetto_trace: Also writes `perfetto_trace.json.gz` there, with the names from `named_scope`.
        create_perfetto_link: Also prints a link to that trace in Perfetto, and waits until it is opened.
        profiler_options: A `ProfileOptions`, which chooses how much is recorded.
    """

    def __init__(
        self,
        log_dir: os.PathLike | str | None = None,
        create_perfetto_link: bool = False,
        create_perfetto_trace: bool = False,
        profiler_options: Any = None,
    ) -> None:
        if log_dir is None and (create_perfetto_link or create_perfetto_trace):
            raise ValueError("A trace for Perfetto is a file, so it needs a log_dir.")
        self._log_dir, self._perfetto = log_dir, (create_perfetto_link, create_perfetto_trace)
        self._options = profiler_options or profiling.Options()
        self._recorded: bytes | None = None
        self.profile_data: Any = None

    @property
    def is_running(self) -> bool:
        """Whether it has been started and not yet stopped."""
        return _running is self

    def start(self) -> "ProfileSession":
        """Starts recording."""
        global _running
        with _lock:
            if _running is not None:
                where = _running._log_dir or "memory"
                raise RuntimeError(f"A trace into {where} is already running; call stop_trace first.")
            if self._log_dir is not None:
                self._log_dir = _folder(self._log_dir)  # Fails now rather than after the work.
            local_devices()  # An accelerator is recorded only if it has started.
            self._session, _running = profiling.Session(self._options), self
        return self

    def stop(self) -> Any:
        """Ends the recording, writes it if there is a `log_dir`, and returns it as a `ProfileData`."""
        global _running
        with _lock:
            if _running is not self:
                raise RuntimeError("This profiler session is not running.")
            _running, self._recorded = None, self._session.stop()
        self.profile_data = profiling.Data.from_serialized_xspace(self._recorded)
        if self._log_dir is not None:
            self.export_profile_data(self._log_dir, *self._perfetto)
        return self.profile_data

    def export_profile_data(
        self,
        log_dir: os.PathLike | str,
        create_perfetto_link: bool = False,
        create_perfetto_trace: bool = False,
        session_id: str | None = None,
    ) -> None:
        """Writes what has been recorded; see the function `export_profile_data`."""
        export_profile_data(self, log_dir, create_perfetto_link, create_perfetto_trace, session_id)

    def __enter__(self) -> "ProfileSession":
        return self if self.is_running else self.start()

    def __exit__(self, *exception: object) -> None:
        if self.is_running:
            self.stop()


def export_profile_data(
    profile_data: Any,
    log_dir: os.PathLike | str,
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    session_id: str | None = None,
) -> None:
    """Writes a `ProfileData`, or a `ProfileSession` that has stopped. `session_id` names its folder."""
    session = profile_data if isinstance(profile_data, ProfileSession) else None
    if session is not None and session._recorded is None:
        raise RuntimeError("export_profile_data: the session has recorded nothing yet; stop it first.")
    folder = _folder(log_dir)
    if session is not None and session_id is None:
        session._session.export(session._recorded, str(folder))
    elif profiling.export is not None:
        profiling.export(profile_data if session is None else session.profile_data, str(folder), session_id or "")
    else:
        raise NotImplementedError("export_profile_data: this jaxlib takes only a ProfileSession, and no session_id.")
    if create_perfetto_link or create_perfetto_trace:
        path = _perfetto.convert(folder, local_devices()[0].client)
        if create_perfetto_link:
            _perfetto.offer(path)


def start_trace(
    log_dir: os.PathLike | str,
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    profiler_options: Any = None,
) -> ProfileSession:
    """Starts a `ProfileSession`, which `stop_trace` ends."""
    return ProfileSession(log_dir, create_perfetto_link, create_perfetto_trace, profiler_options).start()


def stop_trace() -> Any:
    """Ends the trace, writes it and returns it. Work that is still running is cut off, so wait for results first."""
    if (session := _running) is None:
        raise RuntimeError("stop_trace: no trace is running; start_trace begins one.")
    return session.stop()


@contextlib.contextmanager
def trace(
    log_dir: os.PathLike | str | None = None,
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    profiler_options: Any = None,
) -> Iterator[ProfileSession]:
    """A context manager, or decorator, that records its block in a `ProfileSession`."""
    with ProfileSession(log_dir, create_perfetto_link, create_perfetto_trace, profiler_options) as session:
        yield session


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
