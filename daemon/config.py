"""The daemon's configuration: a TOML file, overridden by command-line flags."""

import json
import socket
import time
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from simref.core.errors import SimrefError
from simref.reporting.klarf_options import KlarfOptions, KlarfVersion
from simref.routing.router import Route
from simref.transport.endpoints import DEFAULT_FRAMES_ADDRESS, DEFAULT_RESULTS_ADDRESS, Endpoint

MB = 2**20
PATH_KEYS = ("recipes", "shadow", "state", "klarf_directory", "secret_key", "client_keys")

Backend = Literal["auto", "tensorrt", "openvino", "torch"]
Precision = Literal["fp32", "fp16", "int8"]
_NonEmptyString = Annotated[str, Meta(min_length=1)]
_PositiveNumber = Annotated[float, Meta(gt=0, le=1e9)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]


class Config(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    recipes: tuple[_NonEmptyString, ...] = ()
    backend: Backend = "auto"
    precision: Precision | None = None
    false_alarm_rate: Annotated[float, Meta(gt=0, lt=1)] | None = None
    routes: tuple[Route, ...] = ()
    shadow: _NonEmptyString | dict[str, _NonEmptyString] = {}  # a candidate's path, or paths by serving recipe
    shadow_fraction: _Fraction = 0.1
    name: _NonEmptyString = msgspec.field(default_factory=socket.gethostname)
    frames: str = DEFAULT_FRAMES_ADDRESS
    results: str = DEFAULT_RESULTS_ADDRESS
    metrics: str = "127.0.0.1:9555"
    state: _NonEmptyString = "~/.local/state/simref"
    shared_stream: bool = False
    queue_mb: _PositiveNumber = 256
    max_frame_mb: _PositiveNumber = 256  # twice an 8,192² frame at 16 bit
    journal_mb: Annotated[float, Meta(ge=1, le=1e9)] = 10_240
    journal_days: _PositiveNumber = 90
    retry_mb: _PositiveNumber = 64  # results that are kept in memory while the journal cannot be written
    pixels_mb: Annotated[float, Meta(ge=0, le=1e9)] | None = None  # None is what results leave of `journal_mb`
    pixel_queue_mb: _PositiveNumber = 256
    near_threshold_score: Annotated[float, Meta(ge=0, le=1)] = 0.9
    clean_sample_fraction: _Fraction = 0.01
    klarf_directory: _NonEmptyString | None = None
    wafer_idle_s: Annotated[float, Meta(gt=0, le=86_400)] = 600
    wafer_continuation_s: Annotated[float, Meta(ge=0, le=86_400)] = 86_400
    klarf_version: KlarfVersion | None = None
    class_numbers: dict[str, int] = {}
    secret_key: _NonEmptyString | None = None
    client_keys: tuple[_NonEmptyString, ...] = ()
    insecure: bool = False

    @property
    def frames_endpoint(self) -> Endpoint:
        return Endpoint.parse(self.frames, "sub+connect")

    @property
    def results_endpoint(self) -> Endpoint:
        return Endpoint.parse(self.results, "pub+bind")

    @property
    def klarf_options(self) -> KlarfOptions:
        return KlarfOptions(self.klarf_version, self.class_numbers)

    def compute_cutoff_time(self) -> float:
        """Return the Unix time before which results and pixels have expired."""
        return time.time() - self.journal_days * 86_400

    @property
    def metrics_address(self) -> tuple[str, int]:
        host, _, port = self.metrics.rpartition(":")
        if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 65_536):
            raise SimrefError(f"metrics is {self.metrics!r}, but must be HOST:PORT, such as 127.0.0.1:9555")
        return host.strip("[]"), int(port)


def load_config(file: Path | None, flags: dict[str, Any]) -> Config:
    """Paths in `file` are relative to its directory, and paths in `flags` to the working directory."""
    settings = _make_paths_absolute(_read_config_file(file), file.parent) if file else {}
    overrides = {key: value for key, value in flags.items() if value not in (None, ()) and value is not False}
    config = _validate_settings(
        _make_paths_absolute({"state": Config().state} | settings | overrides, Path()), "the command line"
    )
    if not config.recipes:
        raise SimrefError(
            'no recipe is configured; pass --recipe DIRECTORY, or set recipes = ["DIRECTORY"] in --config'
        )
    if bool(config.secret_key) != bool(config.client_keys):
        raise SimrefError("CURVE needs both secret_key (the daemon's key) and client_keys (the allowed clients' keys)")
    for endpoint in (config.frames_endpoint, config.results_endpoint):
        endpoint.validate_security(bool(config.secret_key), config.insecure)
    if isinstance(config.shadow, str) and len(config.recipes) > 1:
        raise SimrefError(
            f"shadow is one directory, but {len(config.recipes)} recipes are served;"
            ' name the serving one in --config, as in shadow = { NAME = "DIRECTORY" }'
        )
    if config.klarf_directory and config.shared_stream:
        raise SimrefError(
            "klarf_directory cannot be used with shared_stream, because each daemon has only part of a wafer;"
            " run simref export --klarf on all their state directories instead"
        )
    _ = config.metrics_address, config.klarf_options  # these raise if their settings are invalid
    return config


def _read_config_file(file: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise SimrefError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise SimrefError(f"{file} is not valid TOML: {error}") from error
    _validate_settings(settings, str(file))
    return settings


def _validate_settings(settings: dict[str, Any], origin: str) -> Config:
    try:
        return msgspec.convert(settings, Config)
    except msgspec.ValidationError as error:
        hint = f"; the keys are {', '.join(Config.__struct_fields__)}" if "unknown field" in str(error) else ""
        field_name = str(error).rpartition("$.")[2].strip("`")
        if choices := {"backend": Backend, "precision": Precision}.get(field_name):
            hint = f"; choose from {', '.join(get_args(choices))}"
        elif field_name == "klarf_version":
            hint = f"; choose from {', '.join(map(json.dumps, get_args(KlarfVersion)))}, with the quotes"
        elif field_name.startswith("routes[") and hint:
            hint = f"; a route's keys are {', '.join(Route.__struct_fields__)}, and other keys go above [[routes]]"
        raise SimrefError(f"{origin}: {error}{hint}") from error


def _make_paths_absolute(settings: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    def make_absolute(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: make_absolute(path) for name, path in value.items()}
        if isinstance(value, list | tuple):
            return [make_absolute(path) for path in value]
        # Symbolic links are not resolved, so that a reload follows a link that now points to a new recipe.
        return str((base_directory / Path(value).expanduser()).absolute())

    return settings | {key: make_absolute(settings[key]) for key in PATH_KEYS if key in settings}
