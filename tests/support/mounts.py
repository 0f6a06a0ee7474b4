"""Real mounts, for tests of full disks and of shares."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def mount_tmpfs(directory, byte_count=2**24):
    """Skip the test where it is not permitted. A tmpfs uses memory only for what is written to it."""
    directory.mkdir(exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", f"size={byte_count}", "tmpfs", directory]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True, check=False).returncode:
        pytest.skip("cannot mount a tmpfs")
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)
