"""The envelope of a stored export. docs/export.md specifies it, and every later release must read what it writes."""

import hashlib
import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

FORMAT_VERSION = 1


class Kind(NamedTuple):
    """One use of the envelope."""

    magic: bytes  # As in PNG, a transfer that treats the file as text alters these bytes.
    noun: str
    reader: str


_EXPORT = Kind(b"\x89MJAX\r\n\x1a", "export", "deserialize")
_PREAMBLE = struct.Struct("<8sIQQ")  # The magic, the format's version, the file's length, the manifest's length.
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def pack(manifest: dict[str, Any], artifacts: Sequence[bytes], kind: Kind = _EXPORT) -> bytearray:
    text = json.dumps({**manifest, "artifact_lengths": list(map(len, artifacts))}, separators=(",", ":")).encode()
    length = _PREAMBLE.size + len(text) + sum(map(len, artifacts)) + _CHECKSUM_BYTES
    data = bytearray().join([_PREAMBLE.pack(kind.magic, FORMAT_VERSION, length, len(text)), text, *artifacts])
    data += hashlib.sha256(data).digest()
    return data


def verified(blob: Any, kind: Kind = _EXPORT) -> memoryview:
    """Returns a file without its checksum, if it is whole and of a version that we read."""
    if not isinstance(blob, bytes | bytearray | memoryview):
        raise TypeError(f"{kind.reader} takes bytes, not a {type(blob).__name__}. Read a file with Path.read_bytes().")
    data = memoryview(blob).cast("B")
    if not kind.magic.startswith(bytes(data[: len(kind.magic)])):
        raise ValueError(
            f"This is not an {kind.noun} of mini_jax. JAX stores its own in another format, which is not read."
        )
    if len(data) < _PREAMBLE.size:
        raise ValueError(f"The {kind.noun} is truncated: it has only {len(data)} bytes.")
    _, version, length, _ = _PREAMBLE.unpack_from(data)
    if len(data) < length:
        raise ValueError(f"The {kind.noun} is truncated: it has {len(data)} of its {length} bytes.")
    if len(data) > length or hashlib.sha256(data[:-_CHECKSUM_BYTES]).digest() != data[-_CHECKSUM_BYTES:]:
        raise ValueError(f"The {kind.noun} is damaged: its contents do not match its checksum.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The {kind.noun} has format version {version}, and this mini_jax reads up to {FORMAT_VERSION}. "
            "Install a newer mini_jax."
        )
    return data[:-_CHECKSUM_BYTES]


def unpack(data: memoryview) -> tuple[dict[str, Any], list[bytes]]:
    """Returns the manifest and the artifacts of a verified file."""
    start = _PREAMBLE.size + _PREAMBLE.unpack_from(data)[-1]
    manifest, artifacts = json.loads(bytes(data[_PREAMBLE.size : start])), []
    for size in manifest["artifact_lengths"]:
        artifacts.append(bytes(data[start : start + size]))
        start += size
    if start != len(data):
        raise ValueError("the artifacts do not fill the file")
    return manifest, artifacts
