"""Who can reach the coordinator: where it listens, and the certificates that it asks for.

jaxlib would crash or wait for good on most mistakes in either, so they are tried here first.
"""

import errno
import os
import socket
import ssl
import time
from typing import Any

from mini_jax._base import config, errors
from mini_jax._xla import JAXLIB_VERSION, cluster

_LONGEST_LOOKUP = 30  # seconds. A container's name may reach the name server only after it has started.
_ELSEWHERE = "Give coordinator_bind_address an address of this machine; '[::]:{}' is every interface."


def _resolved(host: str, port: str, patience: float) -> list[Any]:
    deadline = time.monotonic() + patience
    while True:
        try:
            return socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
        except socket.gaierror as error:
            if time.monotonic() >= deadline:
                raise ValueError(f"The coordinator cannot find {host}: {error}. {_ELSEWHERE.format(port)}") from None
        time.sleep(1)


def _refusal(family: Any, address: Any) -> OSError | None:
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
            probe.bind(address)
    except OSError as error:
        return error
    return None


def check_can_listen(address: str, timeout: int) -> None:
    """Raises unless this machine has the address, and its port is free."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"The coordinator listens on a host and a port, like 'node1:1234', not on {address!r}.")
    found = _resolved("0.0.0.0" if host == "[::]" else host, port, min(timeout, _LONGEST_LOOKUP))  # IPv6 may be off.
    refusals = [_refusal(family, where) for family, _, _, _, where in found]
    if any(error and error.errno == errno.EADDRINUSE for error in refusals):  # Two jobs could share it, and be mixed.
        raise RuntimeError(f"The coordinator cannot listen on {address}, which is in use. Choose another port.")
    if all(refusals):
        raise RuntimeError(f"The coordinator cannot listen on {address}: {refusals[0]}. {_ELSEWHERE.format(port)}")
    if not cluster.is_loopback(host) and all(cluster.is_loopback(where[0]) for *_, where in found):
        errors.warn(
            f"On this machine {host} is a loopback address, so other machines cannot reach the coordinator. "
            + _ELSEWHERE.format(port)
        )


def _check_files(files: dict[str, str]) -> None:
    for name, path in files.items():
        if not os.path.isfile(path):
            raise FileNotFoundError(f"distributed.initialize: {name} is {path!r}, which is not a file.")
    (chain, key, authorities), context = files.values(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_cert_chain(chain, key, password="")
        context.load_verify_locations(authorities)
    except ssl.SSLError as error:
        raise ValueError(
            f"distributed.initialize: {', '.join(files)} must be a certificate, its unencrypted key and the "
            f"certificates of authorities, all as PEM: {error}"
        ) from None


def credentials(
    cert_file: Any, key_file: Any, ca_file: Any, prefix: str | None, required: bool | None
) -> dict[str, Any]:
    """Returns jaxlib's arguments for mutual TLS, from those of `initialize` and then from the options."""
    given = {config.mtls_cert_file: cert_file, config.mtls_key_file: key_file, config.mtls_ca_file: ca_file}
    files = {option.__name__: option.validate(value) or option.value for option, value in given.items()}
    prefix = prefix or config.mtls_peer_uri_prefix.value
    required = config.distributed_verify_secure_credentials.value if required is None else required
    if not (any(files.values()) or prefix or required):
        return {}
    if missing := [name for name, path in files.items() if not path]:
        raise ValueError(f"distributed.initialize was asked for mutual TLS, which also needs {', '.join(missing)}.")
    if prefix and not prefix.endswith("/"):
        raise ValueError(f"mtls_peer_uri_prefix must end with '/', or {prefix!r} would admit longer names too.")
    _check_files(files)
    if not cluster.HAS_MUTUAL_TLS:
        raise NotImplementedError(f"jaxlib {JAXLIB_VERSION} has no mutual TLS. Install jaxlib 0.11.2 or later.")
    return {**files, "mtls_peer_uri_prefix": prefix or None, "verify_secure_credentials": True}
