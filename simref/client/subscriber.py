"""Receives results from a daemon."""

from collections.abc import Iterator

import zmq

from simref.client.connection import Connection, convert_timeout_to_ms
from simref.core.errors import SimrefError
from simref.core.result import Result, Verdict
from simref.transport import wire
from simref.transport.endpoints import DEFAULT_RESULTS_ADDRESS, Endpoint
from simref.transport.keys import Keys

MAX_BURST_RESULTS = 1000  # other senders' results may never pause


class Subscriber(Connection):
    """Receives all results, or only those with the given `verdicts`. Not thread-safe.

    An `endpoint` without a prefix means `sub+connect`. Results that are published before the connection is
    established are not received; `wait_connected` blocks until it is.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_RESULTS_ADDRESS,
        *,
        verdicts: tuple[Verdict, ...] = (),
        keys: Keys | None = None,
        insecure: bool = False,
    ) -> None:
        parsed_endpoint = Endpoint.parse(endpoint, "sub+connect")
        uses_subscriptions = parsed_endpoint.pattern == "sub"
        if verdicts and not uses_subscriptions:
            raise SimrefError(f"{parsed_endpoint} cannot filter by verdict; use a sub+ endpoint, or omit verdicts")
        super().__init__(parsed_endpoint, zmq.SUB if uses_subscriptions else zmq.PULL, keys, insecure)
        if uses_subscriptions:
            for topic in verdicts or ("",):
                self._socket.subscribe(topic)
        self._attach_socket(keys)

    @property
    def connection_number(self) -> int:
        """0 while no daemon is connected. Otherwise it increases with each new connection."""
        return self._monitor.connection_number

    def wait_connected(self, timeout: float | None = None) -> None:
        """Block until a handshake with a daemon succeeds. Raises TimeoutError after `timeout` seconds."""
        if not self._monitor.handshake_event.wait(timeout):
            raise TimeoutError(f"no daemon on {self.endpoint} within {timeout:g} s; check its --results and the keys")
        self._socket.poll(0)  # a bound socket sends its subscriptions only on its next operation

    def receive(self, timeout: float | None = None) -> Result:
        """Return the next result, with its mask as an array. Raises TimeoutError after `timeout` seconds."""
        if not self._socket.poll(convert_timeout_to_ms(timeout)):
            raise TimeoutError(f"no result from {self.endpoint} within {timeout:g} s")
        return wire.read_result(self._socket.recv_multipart())

    def receive_available(self, timeout: float) -> Iterator[Result]:
        """Yield the results that have arrived, without their masks. Wait up to `timeout` seconds for the first."""
        for index in range(MAX_BURST_RESULTS):
            if not self._socket.poll(0 if index else convert_timeout_to_ms(timeout)):
                return
            verdict, header, _ = self._socket.recv_multipart()
            yield wire.read_result([verdict, header, b""])

    def __iter__(self) -> Iterator[Result]:
        while True:
            yield self.receive()
