import sys
from pathlib import Path

import pytest

from simref.trt_builders.cache import CachedEngine, get_cache_directory


def test_read_returns_the_rebuilt_engine(library, write_graph, profiles):
    assert CachedEngine(library, write_graph(), profiles).read() is None
    plan = CachedEngine(library, write_graph(), profiles).rebuild()
    assert CachedEngine(library, write_graph(), profiles).read() == plan


def test_engine_path_depends_on_graph_profiles_target_and_version(library, write_graph, profiles):
    paths = [
        CachedEngine(library, write_graph(), profiles).path,
        CachedEngine(library, write_graph(), profiles * 2).path,
    ]
    paths.append(CachedEngine(library, write_graph("y = Abs(x)"), profiles).path)
    for attribute in ("target", "version"):
        setattr(library, attribute, "another")
        paths.append(CachedEngine(library, write_graph(), profiles).path)
    assert len(set(paths)) == 5


@pytest.mark.parametrize("corrupt", [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + data[:98:-1]])
def test_read_returns_none_for_a_corrupt_file(library, write_graph, profiles, corrupt):
    engine = CachedEngine(library, write_graph(), profiles)
    engine.rebuild()
    engine.path.write_bytes(corrupt(engine.path.read_bytes()))
    assert engine.read() is None


def test_failed_write_keeps_the_old_engine_and_leaves_no_temporary_file(library, write_graph, profiles, monkeypatch):
    engine, write_bytes = CachedEngine(library, write_graph(), profiles), Path.write_bytes
    plan = engine.rebuild()

    def write_until_disk_full(path, data):
        write_bytes(path, data[:100])
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_until_disk_full)
    with pytest.raises(OSError, match="No space"):
        engine.rebuild()
    assert engine.read() == plan
    assert list(get_cache_directory().iterdir()) == [engine.path]


@pytest.mark.skipif(sys.platform != "linux", reason="the expected paths are Linux's")
@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SIMREF_CACHE": "/explicit", "CACHE_DIRECTORY": "/unit", "XDG_CACHE_HOME": "/xdg"}, "/explicit/engines"),
        ({"CACHE_DIRECTORY": "/unit:/second", "XDG_CACHE_HOME": "/xdg"}, "/unit/engines"),
        ({"XDG_CACHE_HOME": "/xdg"}, "/xdg/simref/engines"),
        ({"SIMREF_CACHE": "", "CACHE_DIRECTORY": "", "XDG_CACHE_HOME": ""}, "/home/user/.cache/simref/engines"),
        ({}, "/home/user/.cache/simref/engines"),
    ],
)
def test_cache_directory_follows_the_documented_precedence(monkeypatch, environment, expected):
    for name in ("SIMREF_CACHE", "CACHE_DIRECTORY", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": "/home/user", **environment}.items():
        monkeypatch.setenv(name, value)
    assert get_cache_directory() == Path(expected)
