"""`simref info`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from simref.cli import options
from simref.cli.context_options import add_context_options, pop_context_sources
from simref.core.errors import FrameError

if TYPE_CHECKING:
    from simref.core.frame import Box
    from simref.io.context_sources import ContextSources


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.EXISTING_PATH)
@options.image_area
@add_context_options
def info(paths: tuple[Path, ...], image_area: Box | None, **option_values: Any) -> None:
    """Print a JSON line for each frame: its shape, pixel size, image area and context, as `inspect` would read them.

    A frame that cannot be read has only `frame_id` and `error`, and makes the exit status 1.
    """
    import msgspec

    from simref.io.discovery import find_images
    from simref.io.image_files import count_pages

    context_sources, files = pop_context_sources(option_values), find_images(paths)
    context_sources = context_sources.load_manifest(files)
    error_count = 0
    for file in files:
        try:
            page_count = count_pages(file)
        except FrameError:
            page_count = 1  # reading the frame reports the cause
        for page in range(page_count):
            record = _describe_frame(file, page, image_area, context_sources)
            error_count += "error" in record
            click.echo(msgspec.json.encode(record))
    if error_count:
        raise click.ClickException(f"{error_count:,} frame(s) could not be read")


def _describe_frame(file: Path, page: int, image_area: Box | None, context_sources: ContextSources) -> dict[str, Any]:
    from simref.io.context_sources import describe_acquisition
    from simref.io.databar import find_image_area
    from simref.io.image_files import format_frame_id, read_frame

    frame_id = format_frame_id(file, page)
    try:
        frame = read_frame(file, page)
        frame = replace(frame, image_area=image_area or frame.image_area)
    except FrameError as error:
        return {"frame_id": frame_id, "error": str(error)}
    return {
        "frame_id": frame_id,
        "shape": frame.pixels.shape,
        "dtype": frame.pixels.dtype.name,
        "bits": frame.bits,
        "pixel_size_nm": frame.pixel_size_nm,
        "pixel_height_nm": frame.pixel_height_nm,
        "image_area": find_image_area(frame),
        "context": describe_acquisition(frame.acquisition) | (context_sources.get_context(file, page) or {}),
    }
