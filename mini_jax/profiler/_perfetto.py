"""Traces in the form that the Perfetto viewer opens."""

import gzip
import http.server
import json
from pathlib import Path
from typing import Any

from mini_jax._xla import profiling

_VIEWER = "https://ui.perfetto.dev"
_ADDRESS = ("127.0.0.1", 9001)  # The only local one that the viewer's page may fetch from.


def convert(log_dir: Path, client: Any) -> Path:
    """Writes the newest trace again beside itself, with XLA's operations named after the user's scopes."""
    newest = max(log_dir.glob("plugins/profile/*/*.trace.json.gz"), key=lambda path: path.stat().st_mtime_ns)
    trace = json.loads(gzip.decompress(newest.read_bytes()))
    trace.pop("metadata", None)  # Perfetto refuses a trace that has it.
    operations = [event for event in trace["traceEvents"] if {"hlo_module", "hlo_op"} <= event.get("args", {}).keys()]
    scopes = profiling.scope_names(client, {event["args"]["hlo_module"] for event in operations})
    for event in operations:
        event["name"] = scopes.get((event["args"]["hlo_module"], event["args"]["hlo_op"]), event["name"])
    target = newest.with_name("perfetto_trace.json.gz")
    target.write_bytes(gzip.compress(json.dumps(trace).encode()))
    return target


def offer(path: Path) -> None:
    """Prints a link that opens the trace in the viewer, and serves that one file until it has been fetched."""
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 5  # Browsers open spare connections and leave them silent.

        def do_GET(self) -> None:
            body = path.read_bytes() if self.path == f"/{path.name}" else b""
            self.send_response(200 if body else 404)
            self.send_header("Access-Control-Allow-Origin", _VIEWER)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            fetched.append(bool(body))

        def log_message(self, *args: Any) -> None:
            pass

    try:
        server = http.server.HTTPServer(_ADDRESS, Handler)
    except OSError as error:
        raise OSError(f"Port {_ADDRESS[1]} is not free ({error}); open {path} at {_VIEWER} by hand.") from None
    with server:
        address = f"http://{_ADDRESS[0]}:{server.server_port}/{path.name}"
        print(f"Waiting for the trace to be opened at {_VIEWER}/#!/?url={address}", flush=True)
        while not any(fetched):
            server.handle_request()
