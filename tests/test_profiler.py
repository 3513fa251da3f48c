"""Traces, annotations and memory profiles."""

import gzip
import http.client
import json
import re
import threading

import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import profiler
from mini_jax._xla import profiling
from mini_jax.profiler import _perfetto


@jax.jit
def model(x):
    with jax.named_scope('encodér "1"'):
        y = jnp.sort(x)
    with jax.named_scope("head"):
        return jax.jit(jnp.tanh)(y)


@profiler.annotate_function
def step(x):
    return model(x).block_until_ready()


def test_a_trace_has_the_users_names(tmp_path):
    x = step(jnp.ones((64, 64)))
    with profiler.trace(tmp_path / "logs [1]", create_perfetto_trace=True):
        with profiler.StepTraceAnnotation("train", step_num=7), profiler.TraceAnnotation("label", size=64):
            step(x)
    (folder,) = (tmp_path / "logs [1]/plugins/profile").iterdir()
    (xplane,) = folder.glob("*.xplane.pb")
    assert "encodér".encode() in xplane.read_bytes()
    host = profiler.ProfileData.from_file(str(xplane)).find_plane_with_name("/host:CPU")
    stats = {event.name: event for line in host.lines for event in line.events}
    assert {"train", "label", "step"} <= stats.keys()
    trace = json.loads(gzip.decompress((folder / "perfetto_trace.json.gz").read_bytes()))
    events = {event.get("name"): event for event in trace["traceEvents"]}
    assert "metadata" not in trace and events["label"]["args"]["size"] == "64"
    assert {name.partition("/")[0] for name in events if name} >= {'encodér "1"', "head"}


def test_one_trace_at_a_time_and_a_failure_ends_it(tmp_path):
    with pytest.raises(ZeroDivisionError), profiler.trace(str(tmp_path)):
        with pytest.raises(RuntimeError, match="already running"):
            profiler.start_trace(tmp_path)
        raise ZeroDivisionError
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        profiler.start_trace(tmp_path / "file")
    with pytest.raises(ValueError, match="local folder"):
        profiler.start_trace("gs://bucket/logs")
    with pytest.raises(RuntimeError, match="no trace is running"):
        profiler.stop_trace()


def test_the_link_serves_the_trace_and_nothing_else(tmp_path, monkeypatch):
    (trace := tmp_path / "perfetto_trace.json.gz").write_bytes(b"trace")
    (tmp_path / "other").write_bytes(b"private")
    answers, clients = [], []

    def fetch(port):
        for path in ("/other", f"/{trace.name}"):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
            connection.request("GET", path)
            response = connection.getresponse()
            answers.append((response.status, response.read()))
            connection.close()

    def follow(message, flush):
        clients.append(threading.Thread(target=fetch, args=[int(re.search(r"127.0.0.1:(\d+)", message)[1])]))
        clients[0].start()

    monkeypatch.setattr(_perfetto, "_ADDRESS", ("127.0.0.1", 0))
    monkeypatch.setattr(_perfetto, "print", follow, raising=False)
    _perfetto.offer(trace)
    clients[0].join()
    assert answers == [(404, b""), (200, b"trace")]


def test_one_server_at_a_time(monkeypatch):
    monkeypatch.setattr(profiling, "serve", lambda port: f"on {port}")  # The real one listens beyond loopback.
    assert profiler.start_server(9999) == "on 9999"
    with pytest.raises(ValueError, match="already running"):
        profiler.start_server(9998)
    profiler.stop_server()
    with pytest.raises(ValueError, match="no profiler server"):
        profiler.stop_server()
    with pytest.raises(ValueError, match="takes a port"):
        profiler.start_server(70000)


def test_the_memory_profile_names_the_function_that_holds_a_buffer(tmp_path):
    def hoard():
        return jnp.ones(100_000)

    def profile():
        profiler.save_device_memory_profile(tmp_path / "memory.prof")
        return gzip.decompress((tmp_path / "memory.prof").read_bytes())

    jnp.ones(100_000)  # The executable is not `hoard`'s.
    x = hoard()
    assert b"hoard" in profile()
    x.delete()
    assert b"hoard" not in profile()
