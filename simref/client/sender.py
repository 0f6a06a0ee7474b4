"""Sends frames to a daemon, with backpressure."""

import socket
import uuid
from dataclasses import replace
from typing import Any

import numpy as np

from simref.client.frame_socket import FrameSocket
from simref.core.frame import WHOLE_FRAME, CareAreas, Frame
from simref.transport import wire
from simref.transport.endpoints import DEFAULT_FRAMES_ADDRESS
from simref.transport.keys import Keys


class Sender(FrameSocket):
    """Sends one run of frames. While the daemon is busy or disconnected, `send` blocks instead of dropping a frame.

    An `endpoint` without a prefix means `pub+bind`, which matches a daemon's unprefixed `--frames`. Blocking for more
    than `timeout` seconds raises TimeoutError, in which case that frame has not been sent. Not thread-safe.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_FRAMES_ADDRESS,
        *,
        source: str | None = None,
        run: str | int | None = None,
        timeout: float | None = None,
        keys: Keys | None = None,
        insecure: bool = False,
    ) -> None:
        super().__init__(endpoint, timeout=timeout, keys=keys, insecure=insecure)
        self.source = source or socket.gethostname()
        self.run = uuid.uuid4().hex if run is None else run
        self.count = 0
        self._has_sent_end_of_wafer = False

    def send(
        self,
        image: np.ndarray | Frame | bytes,
        *,
        frame_id: str | None = None,
        recipe: str | None = None,
        bits: int | None = None,
        pixel_size_nm: float | None = None,
        acquired_at: str | None = None,
        context: dict[str, Any] | None = None,
        care: CareAreas | None = None,
    ) -> int:
        """Send an array, a Frame or the bytes of an image file, and return its `seq`. The pixels are copied."""
        fields = {
            "source": self.source,
            "run": self.run,
            "seq": self.count,
            "frame_id": frame_id,
            "recipe": recipe,
            "bits": bits,
            "pixel_size_nm": pixel_size_nm,
            "acquired_at": acquired_at,
            "context": context,
        }
        if isinstance(image, Frame):
            return self._send_frame(wire.encode_frame(image if care is None else replace(image, care=care), **fields))
        return self._send_frame(wire.encode_frame_message(image, care=None if care == WHOLE_FRAME else care, **fields))

    def send_error(self, reason: str, *, frame_id: str | None = None, context: dict[str, Any] | None = None) -> int:
        """Report a frame that could not be read, so that its wafer shows as incomplete. Return its `seq`."""
        identity = {"source": self.source, "run": self.run, "seq": self.count}
        return self._send_frame(wire.encode_unreadable_frame(reason, frame_id=frame_id, context=context, **identity))

    def _send_frame(self, message: list[wire.MessagePart]) -> int:
        self.send_message(message)
        self.count += 1
        return self.count - 1

    def end_wafer(self, context: dict[str, Any]) -> None:
        """Tell the daemon that every frame of a wafer has been sent. `context` has their lot, wafer and step."""
        self.send_message(wire.encode_end_wafer_message(self.source, self.run, self.count, context))
        self._has_sent_end_of_wafer = True

    def close(self) -> None:
        """Send the end-of-run message, and block until the daemon's host has received every queued message.

        Raises TimeoutError if that takes more than `timeout` seconds, or if the connection is lost meanwhile.
        """
        self._end_run(waits_for_connection=True)

    def _end_run(self, waits_for_connection: bool) -> None:
        try:
            if self._socket.closed or not (self.count or self._has_sent_end_of_wafer):
                return
            if self.count:
                self.send_message(wire.encode_end_message(self.source, self.run, self.count), waits_for_connection)
            self.flush_and_close(self._timeout)
        finally:
            self._close_without_flush()

    def __exit__(self, *exc_info: object) -> None:
        """After an exception, flush only to a daemon that is connected, and never replace that exception."""
        exception = exc_info[1]
        if not isinstance(exception, BaseException):
            self.close()
        elif isinstance(exception, TimeoutError | KeyboardInterrupt):  # do not block again on a flush
            self._close_without_flush()
        else:
            try:
                self._end_run(waits_for_connection=False)
            except TimeoutError as error:
                exception.add_note(f"Run {self.run} of source {self.source} was not ended: {error}")
