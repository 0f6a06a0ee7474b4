"""Serves files: a wafer's KLARF and CSV, the labels, and the outcome of an update."""

import io
import re
import shutil
import sqlite3
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from urllib.parse import quote
from zipfile import ZipFile

import msgspec
from starlette.background import BackgroundTask
from starlette.responses import FileResponse, Response, StreamingResponse

from simref.core.errors import SimrefError
from simref.reporting.defect_table import write_defect_table
from simref.reporting.klarf import write_klarf
from simref.reporting.klarf_options import KlarfOptions, KlarfVersion
from simref.review.labels import write_labels
from simref.review.reviewed_results import read_reviewed_results
from simref.review.store.database import NotFoundError
from simref.review.store.disk_space import require_file_space
from simref.review.store.recipes import get_recipe
from simref.review.store.wafers import get_wafer
from simref.review.web.requests import ReadRequest

CHUNK_BYTES = 2**20
# The report is a page of its own, which must not act as part of this application.
REPORT_POLICY = (
    "sandbox allow-scripts; default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)


class _KlarfQuery(msgspec.Struct):
    version: KlarfVersion | None = None


def send_wafer_csv(request: ReadRequest) -> Response:
    wafer, file = get_wafer(request.connection, request.row_id), io.BytesIO()
    write_defect_table(file, (result for result, _ in read_reviewed_results(request.connection, wafer["id"])))
    return Response(file.getvalue(), headers=_build_headers(f"{_name_wafer(wafer)}.csv"), media_type="text/csv")


def send_wafer_klarf(request: ReadRequest) -> Response:
    wafer, options = (
        get_wafer(request.connection, request.row_id),
        KlarfOptions(request.parse_query(_KlarfQuery).version),
    )

    def write_files(directory: Path) -> None:
        outcomes = read_reviewed_results(request.connection, wafer["id"])
        summary = write_klarf(directory / f"{_name_wafer(wafer)}.klarf", outcomes, options)
        if not summary.paths:
            raise SimrefError(" ".join(summary.warnings))
        if summary.warnings:
            (directory / "WARNINGS.txt").write_text("".join(f"{line}\n" for line in summary.warnings), encoding="utf-8")

    return _send_archive(request, _name_wafer(wafer), write_files)


def send_labels(request: ReadRequest) -> Response:
    name = get_recipe(request.connection, request.row_id)["name"]
    return _send_archive(
        request, _make_file_name(name, "labels"), lambda path: write_labels(request.connection, name, path / "labels")
    )


def send_updated_recipe(request: ReadRequest) -> Response:
    path = _check_exists(request.service.updates.get_update(request.connection, request.row_id).recipe_path)
    return _send_archive(request, _make_file_name(path.name), lambda target: shutil.copytree(path, target / path.name))


def send_comparison(request: ReadRequest) -> Response:
    path = _check_exists(request.service.updates.get_update(request.connection, request.row_id).report_path)
    return FileResponse(path, headers={"Content-Security-Policy": REPORT_POLICY})


def _check_exists(path: Path) -> Path:
    if not path.exists():
        raise NotFoundError(f"this update has no {path.name}; it did not finish, or its files were deleted")
    return path


def _make_file_name(*parts: str) -> str:
    return "_".join(re.sub(r"[^A-Za-z0-9-]+", "-", part).strip("-")[:50] or "x" for part in parts if part)


def _name_wafer(wafer: sqlite3.Row) -> str:
    is_incomplete = wafer["uninspected_count"] or wafer["unattributed_count"]
    return _make_file_name(
        wafer["lot"], wafer["name"], wafer["step"], wafer["day"], "incomplete" if is_incomplete else ""
    )


def _build_headers(file_name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{quote(file_name)}"'}


def _send_archive(request: ReadRequest, name: str, write_files: Callable[[Path], object]) -> Response:
    """Send a ZIP file of what `write_files` puts in a directory. It may be large, so it is built on disk."""
    parent = request.service.database.directory
    require_file_space(parent, 0)
    file = TemporaryFile(dir=parent)  # noqa: SIM115 (the response closes it)
    try:
        with TemporaryDirectory(dir=parent, prefix=".simref-") as directory, ZipFile(file, "w") as archive:
            write_files(Path(directory))
            for path in sorted(Path(directory).rglob("*")):
                require_file_space(parent, path.stat().st_size)
                archive.write(path, path.relative_to(directory))
                if path.is_file():
                    path.unlink()
    except BaseException:
        file.close()
        raise
    headers = _build_headers(f"{name}.zip") | {"Content-Length": str(file.tell())}
    file.seek(0)
    chunks = iter(lambda: file.read(CHUNK_BYTES), b"")
    return StreamingResponse(
        chunks, headers=headers, media_type="application/zip", background=BackgroundTask(file.close)
    )
