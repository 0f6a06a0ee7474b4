"""A fake `pycuda.driver`. Queued work runs only when its stream is synchronised, the latest that CUDA allows."""

import threading
import weakref
from collections import Counter

import numpy as np


class Error(Exception):
    pass


class LogicError(Error):
    pass


class ApiMisuseError(BaseException):
    """Derives from BaseException, so that the code under test cannot catch it with `except Exception`."""


class DeviceState:
    def __init__(self):
        self.initialised = False
        self.thread_local = threading.local()
        self.lock = threading.Lock()
        self.allocations = weakref.WeakValueDictionary()  # by address
        self.streams = weakref.WeakValueDictionary()  # by handle
        self.pinned_buffers = []
        self.pending_downloads = {}  # host memory that a queued copy will write, by id
        self.counts = Counter()
        self.batch_sizes = []  # the size of each batch that an engine ran
        self.free_bytes = 8 << 30
        self.fault = None  # once set, every synchronisation fails, as after a real fault

    def get_context_depth(self):
        return getattr(self.thread_local, "depth", 0)

    def require_context(self):
        if not self.get_context_depth():
            raise ApiMisuseError("no context is current in this thread")

    def get_view(self, address, count, dtype):
        byte_count = count * np.dtype(dtype).itemsize
        for start, allocation in list(self.allocations.items()):
            if start <= address and address + byte_count <= start + len(allocation.memory):
                return allocation.memory[address - start :][:byte_count].view(dtype)
        raise ApiMisuseError(f"{byte_count} bytes at {address:#x} are outside every live allocation")


state = DeviceState()


def init(flags=0):
    state.initialised = True


class Device:
    def __init__(self, ordinal, /):
        if not state.initialised:
            raise ApiMisuseError("init() was not called")

    def retain_primary_context(self):
        return Context()


class Context:
    def push(self):
        state.thread_local.depth = state.get_context_depth() + 1

    @staticmethod
    def pop():
        state.require_context()
        state.thread_local.depth -= 1


class DeviceAllocation:
    def __init__(self, size, /):
        self._state, self.memory = state, np.empty(size, np.uint8)
        with state.lock:
            state.counts["allocations"] += 1
            self._address = state.counts["allocations"] << 32
            state.allocations[self._address] = self

    def __int__(self):
        return self._address

    def __del__(self):
        self._state.counts["freed" if self._state.get_context_depth() else "leaked"] += 1


def mem_alloc(size, /):
    state.require_context()
    if size > state.free_bytes:
        raise Error("cuMemAlloc failed: out of memory")
    state.free_bytes -= size
    return DeviceAllocation(size)


class _PageLockedArray(np.ndarray):
    def copy(self):
        _require_download_complete(self)
        return np.array(self)


def pagelocked_empty(shape, dtype, order="C", mem_flags=0):
    state.require_context()
    state.pinned_buffers.append(np.empty(shape, dtype, order).view(_PageLockedArray))
    return state.pinned_buffers[-1]


class Stream:
    def __init__(self, flags=0):
        state.require_context()
        self.pending_operations, self.captured_operations = [], None
        state.streams[self.handle] = self

    @property
    def handle(self):
        return id(self)

    def synchronize(self):
        state.require_context()
        if self.captured_operations is not None:
            raise ApiMisuseError("the stream is being captured")
        operations, self.pending_operations = self.pending_operations, []
        if state.fault:
            raise LogicError(f"cuStreamSynchronize failed: {state.fault}")
        for operation in operations:
            operation()


def memcpy_htod_async(dest, src, stream=None):
    _require_asynchronous_copy(src, stream)
    target, snapshot = state.get_view(dest, src.size, src.dtype), np.array(src)
    state.counts["uploaded_bytes"] += src.nbytes

    def perform_copy():
        if not np.array_equal(src, snapshot):
            raise ApiMisuseError("host memory changed before its copy was synchronised")
        target[:] = src

    stream.pending_operations.append(perform_copy)


def memcpy_dtoh_async(dest, src, stream=None):
    _require_asynchronous_copy(dest, stream)
    source = state.get_view(src, dest.size, dest.dtype)
    dest[:] = np.nan  # exposes premature reads that `_PageLockedArray` cannot intercept
    state.pending_downloads[id(dest)] = dest
    state.counts["downloaded_bytes"] += dest.nbytes

    def perform_copy():
        dest[:] = source
        del state.pending_downloads[id(dest)]

    stream.pending_operations.append(perform_copy)


def _require_asynchronous_copy(host, stream):
    state.require_context()
    if stream is None:
        raise ApiMisuseError("stream is None, so the copy would use the default stream")
    if not (host.flags.c_contiguous and any(np.may_share_memory(host, block) for block in state.pinned_buffers)):
        raise ApiMisuseError("an asynchronous copy needs contiguous, page-locked memory")


def _require_download_complete(host):
    if any(np.may_share_memory(host, pending) for pending in list(state.pending_downloads.values())):
        raise ApiMisuseError("host memory was read before its stream was synchronised")
