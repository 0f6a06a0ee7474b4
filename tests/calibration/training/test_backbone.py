import subprocess
import sys

from simref.calibration.training.backbone import HUB_REVISION, find_weights

# The hook refuses each look-up and connection, so none leaves the process.
SCRIPT = """
import sys

events = []


def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        events.append(event)
        raise OSError("the network is refused")


sys.addaudithook(refuse_network)
from simref.calibration.training.backbone import find_weights

print(find_weights(), events)
"""


def test_find_weights_opens_no_connection_once_the_pinned_revision_is_cached(tmp_path):
    path = find_weights()
    environment = {"HOME": str(tmp_path), "HF_HUB_CACHE": str(path.parents[3])}

    output = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True).stdout

    assert (path.parent.name, output) == (HUB_REVISION, f"{path} []\n")
