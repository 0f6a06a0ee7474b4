"""`simref build` and `simref selftest`."""

from pathlib import Path

import click

from simref.cli import options

PRECISIONS = click.Choice(["fp16", "int8", "fp32"])


@click.command()
@options.recipe
@click.option(
    "--precision", type=click.Choice(["fp16", "fp32"]), default="fp16", show_default=True, help="Inference precision."
)
@click.option("--force", is_flag=True, help="Rebuild engines that are already cached.")
def build(recipe: Path, precision: str, force: bool) -> None:
    """Compile a recipe's TensorRT engines into the cache.

    The daemon builds missing engines at startup; building them in advance avoids that delay. With TensorRT for RTX,
    no GPU is required.
    """
    from simref.backends.batching import compute_batch_limits, compute_search_bytes
    from simref.backends.device import find_gpu
    from simref.backends.tensorrt_engines import get_recipe_engines, translate_engine_errors
    from simref.recipe.manifest import Recipe
    from simref.trt_builders.library import TensorRtLibrary

    loaded_recipe = Recipe.load(recipe)
    with translate_engine_errors():
        library = TensorRtLibrary(find_gpu())
        click.echo(f"{library.version}, {precision}, for {library.target}")
        for graph, engine in get_recipe_engines(library, loaded_recipe, precision).items():
            cached_plan = None if force else engine.read()
            plan = cached_plan or engine.rebuild()
            status = "cached" if cached_plan else "built"
            click.echo(f"{graph:<10} {status:<6} {len(plan) / 2**20:5.1f} MiB  {engine.path}")
    bank_size = loaded_recipe.manifest.bank_size
    for limit in compute_batch_limits(bank_size):
        click.echo(
            f"up to {limit.batch_size} tiles of up to {limit.side_px} px per batch: "
            f"the nearest-neighbour search uses at most {compute_search_bytes(limit, bank_size) >> 20} MiB"
        )


@click.command()
@options.recipe
@options.backend
@click.option(
    "--precision", type=PRECISIONS, help="Test only this precision.  [default: the fastest that passes validation]"
)
@click.option("--seconds", type=click.FloatRange(0), default=2.0, show_default=True, help="Benchmark duration.")
def selftest(recipe: Path, backend: str, precision: str | None, seconds: float) -> None:
    """Validate a back end against the recipe's probe frames, and measure its speed.

    The exit status is 1 if no tested precision is within tolerance.
    """
    import numpy as np

    from simref.backends.base import Tile
    from simref.backends.benchmark import measure_speed
    from simref.backends.cuda_streams import StreamBackend
    from simref.backends.selection import list_precisions, open_and_validate, select_backend
    from simref.recipe.manifest import Recipe

    loaded_recipe, backend_spec = Recipe.load(recipe), select_backend(backend)
    click.echo(f"{backend_spec.name} on {backend_spec.device}: {backend_spec.reason}")
    for candidate_precision in list_precisions(backend_spec, precision):
        backend_instance, agreement = open_and_validate(backend_spec, loaded_recipe, candidate_precision)
        click.echo(
            f"{candidate_precision} {'agrees' if agreement.ok else 'DISAGREES'} with the probes: "
            f"error {agreement.error:.4f}, tolerance {agreement.tolerance:.4f}"
        )
        if agreement.ok:
            shape = 512, 512, loaded_recipe.manifest.channels
            pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
            tile = Tile(pixels, 1 / 255, download_threshold=np.inf)
            speed = measure_speed(
                backend_instance.run, tile, backend_instance.batch_size, backend_instance.concurrency, seconds
            )
            click.echo(f"512×512, graphs only: {speed}")
            if isinstance(backend_instance, StreamBackend):
                click.echo(f"GPU memory: {backend_instance.get_memory_bytes() >> 20:,} MiB, and the CUDA context")
            return
        del backend_instance  # free its GPU memory before the next precision is loaded
    raise SystemExit(1)
