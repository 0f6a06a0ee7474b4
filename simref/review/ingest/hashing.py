"""The hashes that the database stores. They are part of the format."""

import hashlib
from operator import attrgetter

import msgspec

from simref.core.result import Result

_get_identity = attrgetter("daemon", "result_seq", "source", "run", "seq", "count", "frame_id", "verdict", "score")


def compute_hash(data: bytes) -> int:
    """Return a signed 64-bit integer."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def compute_result_digest(result: Result) -> int:
    """Return `frames.digest`, which identifies a result together with its time."""
    return compute_hash(msgspec.json.encode(_get_identity(result)))
