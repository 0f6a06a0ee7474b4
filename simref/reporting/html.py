"""Renders self-contained HTML pages from `templates/`. Every value is HTML-escaped."""

from base64 import b64encode
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2

from simref.core.wafer_context import WaferKey

MAX_TEXT_LENGTH = 400  # characters; frame names and context come from senders, and may be of any length


def create_environment(package_name: str) -> jinja2.Environment:
    """Return an environment for the package's `templates/`, which escapes every value."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package_name),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )


def write_page(path: Path, template: str, **values: Any) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(_ENVIRONMENT.get_template(template).generate(**values))


def format_utc_time(time: str | None) -> str:
    """Format a result's ISO 8601 `time` to the second."""
    return f"{datetime.fromisoformat(time).astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" if time else ""


def format_wafer_name(wafer: WaferKey) -> str:
    return " ".join(name[:MAX_TEXT_LENGTH] for name in wafer if name)


def _format_significant(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def _encode_data_url(image: bytes, subtype: str = "jpeg") -> str:
    return f"data:image/{subtype};base64,{b64encode(image).decode()}"


_ENVIRONMENT = create_environment("simref.reporting")
_ENVIRONMENT.filters["data_url"] = _encode_data_url
_ENVIRONMENT.filters["utc_time"] = format_utc_time
_ENVIRONMENT.filters["significant"] = _format_significant
_ENVIRONMENT.filters["wafer_name"] = format_wafer_name
_ENVIRONMENT.filters["thousands"] = "{:,}".format
