"""Reads the state of a TCP connection from the Linux kernel."""

import socket
import struct
import sys
from dataclasses import dataclass

IS_SUPPORTED = sys.platform == "linux"

# From `struct tcp_info` in linux/tcp.h: state, probes, unacked, last_data_sent, last_ack_recv and segs_in.
_TCP_INFO = struct.Struct("=B2xB20xI16xI8xI80xI")
_TCP_ESTABLISHED = 1


@dataclass(frozen=True, slots=True)
class TcpStatus:
    is_established: bool
    is_awaiting_response: bool  # the last data segment or window probe has had no ACK
    received_segment_count: int
    unacknowledged_bytes: int  # including those that are not yet sent


def read_tcp_status(connection: socket.socket) -> TcpStatus:
    import fcntl
    import termios

    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size).ljust(_TCP_INFO.size, b"\0")
    state, probe_count, unacked_count, ms_since_data_sent, ms_since_ack, segment_count = _TCP_INFO.unpack(info)
    (unacknowledged_bytes,) = struct.unpack("i", fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))
    # A receiver that is out of buffer space discards a segment but responds, so `unacked_count` alone is no evidence.
    is_awaiting_response = probe_count > 0 or (unacked_count > 0 and ms_since_data_sent < ms_since_ack)
    return TcpStatus(state == _TCP_ESTABLISHED, is_awaiting_response, segment_count, unacknowledged_bytes)
