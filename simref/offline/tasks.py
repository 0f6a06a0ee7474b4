"""The task that a local thread or a cluster worker runs: inspecting a batch of frames from files."""

import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from simref.core.errors import FrameError, RecipeError
from simref.core.frame import Box, CareAreas, Frame
from simref.core.result import Result
from simref.inspection.fault_isolation import run_with_fault_isolation
from simref.inspection.inspector import Inspector
from simref.io.image_files import read_frame, read_reference
from simref.reporting.result_frames import compute_pixels_crc32
from simref.reporting.thumbnails import Thumbnails, encode_reference, render_thumbnails
from simref.routing.router import Route, Router

Outcome = tuple[Result, Thumbnails | None]


@dataclass(frozen=True, slots=True)
class InspectionSettings:
    """Every input that determines a result, except the files."""

    recipe: Path
    backend: str = "auto"
    precision: str | None = None
    false_alarm_rate: float | None = None
    min_defect_px: int | None = None
    pixel_size_nm: float | None = None
    bits: int | None = None
    care: CareAreas = field(default_factory=CareAreas)
    references: Path | None = None
    image_area: Box | None = None
    other_recipes: tuple[Path, ...] = ()  # absolute paths
    routes: tuple[Route, ...] = ()  # which choose between `recipe` and `other_recipes`

    def open_inspector(self, recipe: Path | None = None) -> Inspector:
        return Inspector(recipe or self.recipe, self.backend, self.precision, self.false_alarm_rate, self.min_defect_px)


class FileTask(NamedTuple):
    """One frame. Paths are absolute, because a worker has its own working directory."""

    frame_id: str
    path: Path
    page: int
    reference: Path | None
    overview: bool  # whether to render an overview thumbnail even if the frame is clean
    routing_context: dict[str, str] | None = (
        None  # only the keys that routes test, so that no other invalidates a result
    )


class BackendInfo(NamedTuple):
    """The recipes and back end that the settings resolve to on the machine that inspects."""

    recipe_sha256: str  # of each recipe, separated by spaces, as are `backend` and `precision`
    backend: str
    precision: str
    concurrency: int
    batch_size: int
    class_names: tuple[str, ...]


class FileInspector:
    """Inspects frames from files. Thread-safe."""

    def __init__(self, settings: InspectionSettings) -> None:
        self._settings = settings
        self._inspectors: dict[str, Inspector] = {}
        for path in settings.recipe, *settings.other_recipes:
            inspector = settings.open_inspector(path)
            if self._inspectors.setdefault(inspector.recipe.name, inspector) is not inspector:
                raise RecipeError(f'two recipes are named "{inspector.recipe.name}"; rename {path}, or remove it')
        recipes = [inspector.recipe for inspector in self._inspectors.values()]
        backends = [inspector.backend for inspector in self._inspectors.values()]
        self._router = Router(settings.routes, {recipe.name: recipe.manifest.pixel_size_nm for recipe in recipes})
        self.backend_info = BackendInfo(
            " ".join(recipe.sha256 for recipe in recipes),
            " ".join(backend.name for backend in backends),
            " ".join(backend.precision for backend in backends),
            min(backend.concurrency for backend in backends),
            min(backend.batch_size for backend in backends),
            tuple(dict.fromkeys(entry.name for recipe in recipes for entry in recipe.manifest.classes)),
        )

    def run_tasks(self, tasks: list[FileTask]) -> list[Outcome]:
        """Return one outcome per task, in order. Raises only DeviceError."""
        return run_with_fault_isolation(tasks, self._inspect_batch, make_error_outcome, lambda task: task.frame_id)

    def _inspect_batch(self, tasks: list[FileTask]) -> list[Outcome]:
        started_at = time.perf_counter()
        frames = [read_task_frame(task, self._settings) for task in tasks]
        results = self._inspect_frames(tasks, frames)
        latency_ms = round(1000 * (time.perf_counter() - started_at), 2)
        return [
            (
                replace(
                    result,
                    frame_id=task.frame_id,
                    time=_format_current_time(),
                    acquired_at=frame.acquired_at,
                    latency_ms=latency_ms,
                    pixels_crc32=compute_pixels_crc32(frame.pixels),
                    mask=None,
                    reference=None,
                ),
                _render_images(frame, result, task),
            )
            for task, frame, result in zip(tasks, frames, results, strict=True)
        ]

    def _inspect_frames(self, tasks: list[FileTask], frames: list[Frame]) -> list[Result]:
        indices_by_recipe = defaultdict(list)
        for index, (task, frame) in enumerate(zip(tasks, frames, strict=True)):
            indices_by_recipe[self._router.select_recipe(task.routing_context, frame.pixel_size_nm)].append(index)
        keep_reference = any(task.overview for task in tasks)
        results: dict[int, Result] = {}
        for name, indices in indices_by_recipe.items():
            batch = [frames[index] for index in indices]
            results |= zip(indices, self._inspectors[name].inspect_batch(batch, keep_reference), strict=True)
        return [results[index] for index in range(len(frames))]


def _render_images(frame: Frame, result: Result, task: FileTask) -> Thumbnails | None:
    thumbnails = render_thumbnails(frame, result, include_clean=task.overview)
    return thumbnails and msgspec.structs.replace(thumbnails, reference=encode_reference(result))


def read_task_frame(task: FileTask, settings: InspectionSettings) -> Frame:
    frame = read_frame(task.path, task.page)
    reference = None
    if task.reference is not None:
        reference = read_reference(task.reference, task.page)
    elif settings.references is not None:
        raise FrameError(
            f"{settings.references} has no captured reference for this frame; "
            "give the reference the frame's relative path, or a file stem that only those two files share"
        )
    return replace(
        frame,
        bits=settings.bits or frame.bits,
        pixel_size_nm=settings.pixel_size_nm or frame.pixel_size_nm,
        image_area=settings.image_area or frame.image_area,
        care=settings.care,
        reference=reference,
    )


def make_error_outcome(task: FileTask, reason: str) -> Outcome:
    return Result(verdict="error", frame_id=task.frame_id, time=_format_current_time(), reason=reason), None


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
