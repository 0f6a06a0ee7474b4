"""CURVE authentication of clients against an allowlist of public keys."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import zmq

from simref.daemon.config import Config
from simref.transport.keys import Keys, load_public_key

log = logging.getLogger(__name__)

MAX_LOGGED_KEYS = 100


class _KeyAllowlist:
    def __init__(self, allowed_keys: set[bytes]) -> None:
        self._allowed_keys = allowed_keys
        self._logged_keys: set[bytes] = set()

    def callback(self, domain: str, key: bytes) -> bool:
        # pyzmq requires this method name. A rejected client retries, so each key is logged only once.
        if key not in self._allowed_keys and key not in self._logged_keys and len(self._logged_keys) < MAX_LOGGED_KEYS:
            self._logged_keys.add(key)
            log.warning("rejected the client with public key %s, which is not in client_keys", key.decode())
        return key in self._allowed_keys


@contextmanager
def authenticate_clients(context: zmq.Context, config: Config) -> Iterator[Keys | None]:
    """Yield the daemon's keys, or None if `secret_key` is not set.

    Open sockets only inside this context: without an authenticator, CURVE accepts any client key.
    """
    if not config.secret_key:
        yield None
        return
    from zmq.auth.thread import ThreadAuthenticator  # deferred: it imports asyncio, which slows start-up

    keys = Keys.load(config.secret_key)
    allowlist = _KeyAllowlist({load_public_key(file) for file in config.client_keys})
    authenticator = ThreadAuthenticator(context)
    authenticator.configure_curve_callback(credentials_provider=allowlist)
    authenticator.start()
    try:
        yield keys
    finally:
        authenticator.stop()
