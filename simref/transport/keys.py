"""Creates and loads CURVE key pairs in ZeroMQ's certificate format."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import zmq.auth
from zmq.utils import z85

from simref.core.errors import SimrefError


@dataclass(frozen=True, slots=True)
class Keys:
    """One peer's key pair. `server` is the daemon's public key on a client, and None on the daemon."""

    public: bytes
    secret: bytes = field(repr=False)
    server: bytes | None = None

    @classmethod
    def load(cls, secret_file: str | Path, server_file: str | Path | None = None) -> Keys:
        public, secret = _read_certificate(secret_file)
        if secret is None:
            raise SimrefError(f"{secret_file} contains no secret key; pass the .key_secret file")
        return cls(public, secret, load_public_key(server_file) if server_file else None)


def load_public_key(file: str | Path) -> bytes:
    return _read_certificate(file)[0]


def _read_certificate(file: str | Path) -> tuple[bytes, bytes | None]:
    try:
        key_pair = zmq.auth.load_certificate(file)
        if any(len(z85.decode(key)) != 32 for key in key_pair if key is not None):
            raise ValueError("a key is not 32 bytes long")
    except (ValueError, KeyError) as error:
        raise SimrefError(f"{file} is not a CURVE key file; create one with `simref keygen NAME`") from error
    return key_pair


def create_keys(name: Path) -> tuple[Path, Path]:
    """Write the public NAME.key, and NAME.key_secret with mode 0600. Return both paths."""
    public_file, secret_file = Path(f"{name}.key"), Path(f"{name}.key_secret")
    for file in (public_file, secret_file):
        if os.path.lexists(file):
            raise SimrefError(
                f"{file} already exists, and key files are never overwritten; remove it or choose another name"
            )
    secret_file.touch(mode=0o600, exist_ok=False)
    zmq.auth.create_certificates(name.parent, name.name)
    return public_file, secret_file
