"""The on-disk engine cache.

Each file is the engine's SHA-256 followed by the engine, because TensorRT does not verify what it deserialises.
"""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

from simref.trt_builders.builder import Profile, build_engine
from simref.trt_builders.library import EngineError, TensorRtLibrary

log = logging.getLogger(__name__)

BUILD_SETTINGS_VERSION = 1  # increment when `build_engine` produces a different engine from the same arguments
DIGEST_BYTES = 32


def get_cache_directory() -> Path:
    """Return `engines` under the first of $SIMREF_CACHE, systemd's $CACHE_DIRECTORY and the user's cache directory."""
    # $CACHE_DIRECTORY is a list of paths if the unit specifies several.
    if configured := os.environ.get("SIMREF_CACHE") or os.environ.get("CACHE_DIRECTORY", "").split(os.pathsep)[0]:
        return Path(configured) / "engines"
    return platformdirs.user_cache_path("simref", appauthor=False) / "engines"


def read_cache_file(path: Path) -> bytes | None:
    """Return what `write_cache_file` stored, or None if the file is missing or corrupt."""
    try:
        contents = path.read_bytes()
    except FileNotFoundError:
        return None
    if hashlib.sha256(payload := contents[DIGEST_BYTES:]).digest() == contents[:DIGEST_BYTES]:
        return payload
    log.warning("%s is corrupt: its contents do not match its SHA-256", path)
    return None


def write_cache_file(path: Path, payload: bytes) -> None:
    # Several daemons may write concurrently. The atomic rename keeps readers from seeing a partial file.
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


class CachedEngine:
    """One graph's engine. Its file name is a hash of all the build's inputs, including the graph's precision."""

    def __init__(self, library: TensorRtLibrary, graph_path: Path, profiles: Sequence[Profile]) -> None:
        self.library, self.graph_path, self.profiles = library, graph_path, profiles
        settings = json.dumps([BUILD_SETTINGS_VERSION, library.version, library.target, profiles])
        key = hashlib.sha256(graph_path.read_bytes() + settings.encode()).hexdigest()
        self.path = get_cache_directory() / f"{graph_path.stem}-{key[:24]}.engine"

    def read(self) -> bytes | None:
        """Return the serialised engine, or None if its file is missing or corrupt."""
        return read_cache_file(self.path)

    def rebuild(self) -> bytes:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        log.info("building %s with %s for %s", self.graph_path.name, self.library.version, self.library.target)
        plan = build_engine(self.library, self.graph_path, self.profiles)
        write_cache_file(self.path, plan)
        return plan

    def load(self, runtime: Any) -> Any:
        """Return an `ICudaEngine`, building it if necessary. The CUDA context that will run it must be current."""
        if plan := self.read():
            if (engine := runtime.deserialize_cuda_engine(plan)) is not None:
                return engine
            log.warning("cached engine %s cannot be deserialised: %s", self.path, self.library.pop_errors())
        if (engine := runtime.deserialize_cuda_engine(self.rebuild())) is None:
            raise EngineError(
                f"{self.library.version} cannot load the rebuilt engine {self.path}: {self.library.pop_errors()}"
            )
        return engine
