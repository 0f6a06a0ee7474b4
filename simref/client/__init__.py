"""Clients of the daemon. Like the ZeroMQ sockets that they wrap, they must be used by one thread at a time.

with Subscriber() as results, Sender(source="sem-1") as sender:
    sender.send(pixels, context={"lot": "A1"})
    print(results.receive().verdict)
"""

from simref.client.sender import Sender
from simref.client.subscriber import Subscriber
from simref.transport.keys import Keys

__all__ = ["Keys", "Sender", "Subscriber"]
