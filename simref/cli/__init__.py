"""The `simref` command. Each subcommand imports its dependencies when it runs, so that `--help` starts quickly."""

import logging
import os
import pkgutil
from importlib import import_module
from typing import Any

import click

from simref.core.errors import SimrefError

CALIBRATE_EXTRA_MODULES = {"torch", "onnx", "onnxscript", "safetensors", "huggingface_hub", "matplotlib"}


class _InvocationError(click.ClickException):
    """Invalid input or configuration. It has the exit status of a usage error, but prints no usage text."""

    exit_code = 2


class _CommandGroup(click.Group):
    """Reports expected failures as a message, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (SimrefError, OSError) as error:
            raise _InvocationError(str(error)) from error
        except ModuleNotFoundError as error:
            if error.name not in CALIBRATE_EXTRA_MODULES:
                raise
            raise _InvocationError(
                f'this command requires {error.name}; in the checkout, run pip install ".[calibrate]"'
            ) from error


@click.group(cls=_CommandGroup)
@click.version_option(package_name="simref")
def main() -> None:
    """Find defects in SEM frames without a captured reference."""
    # The commands already use every core on whole frames, so OpenCV's thread pool would only busy-wait.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("simref").setLevel(logging.INFO)


for _module in pkgutil.iter_modules(__path__):
    for _member in vars(import_module(f"{__name__}.{_module.name}")).values():
        if isinstance(_member, click.Command):
            main.add_command(_member)
