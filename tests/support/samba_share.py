"""A Samba server on loopback, mounted through rclone and FUSE, with cached attributes and listings."""

import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from daemon_process import find_free_port, wait_until

CACHE_TIME = "2s"
CONFIGURATION = """[global]
interfaces = 127.0.0.1
bind interfaces only = yes
smb ports = {port}
map to guest = bad user
load printers = no
disable netbios = yes
{directories}
[share]
path = {path}
guest ok = yes
force user = root
"""
DIRECTORY_KEYS = ("private dir", "lock directory", "state directory", "cache directory", "pid directory", "ncalrpc dir")


def can_mount_share():
    has_programs = all(map(shutil.which, ("smbd", "rclone", "fusermount3")))
    return has_programs and os.geteuid() == 0 and os.access("/dev/fuse", os.R_OK | os.W_OK)


class SambaShare:
    """What is written to `server_directory` appears, read-only, in `mount_point`."""

    def __init__(self, directory: Path, mount_point: Path):
        self.server_directory, self.mount_point = directory / "files", mount_point
        self._directory, self._port = directory, find_free_port()
        self._server = self._client = None
        self.server_directory.mkdir(parents=True)
        directories = "\n".join(f"{key} = {directory}/run" for key in DIRECTORY_KEYS)
        text = CONFIGURATION.format(port=self._port, directories=directories, path=self.server_directory)
        (directory / "smb.conf").write_text(text)
        (directory / "run").mkdir()

    def _start_process(self, *command):
        with (self._directory / "log").open("ab") as log:
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def start_server(self):
        options = "--foreground", "--no-process-group", "--log-basename", self._directory
        self._server = self._start_process("smbd", *options, "--configfile", self._directory / "smb.conf")
        wait_until(self._is_listening, "Samba")

    def kill_server(self):
        if self._server and self._server.poll() is None:
            os.killpg(self._server.pid, signal.SIGKILL)  # it has a process for each client
            self._server.communicate()

    def mount_share(self):
        remote = f":smb,host=127.0.0.1,port={self._port},user=guest:share"
        options = f"--read-only --dir-cache-time {CACHE_TIME} --attr-timeout {CACHE_TIME} --config /dev/null".split()
        self._client = self._start_process("rclone", "mount", remote, self.mount_point, *options)
        wait_until(lambda: self._client.poll() is not None or self.mount_point.is_mount(), "the mount")
        assert self._client.poll() is None, (self._directory / "log").read_text()

    def unmount_share(self):
        if self._client:
            self._client.kill()
            self._client.communicate()
            subprocess.run(["fusermount3", "-uz", self.mount_point], check=False)
            self._client = None

    def close(self):
        self.unmount_share()
        self.kill_server()
