"""Finds defects in SEM frames of wafers without a captured reference."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# OpenVINO, ONNX Runtime and huggingface_hub send telemetry unless these variables are set before their import.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from simref.core.errors import SimrefError
    from simref.core.frame import CareAreas, Frame
    from simref.core.result import Defect, Result
    from simref.inspection.inspector import Inspector

__all__ = ["CareAreas", "Defect", "Frame", "Inspector", "Result", "SimrefError"]
_MODULE_BY_NAME = {
    "CareAreas": "core.frame",
    "Defect": "core.result",
    "Frame": "core.frame",
    "Inspector": "inspection.inspector",
    "Result": "core.result",
    "SimrefError": "core.errors",
}


def __getattr__(name: str) -> Any:
    # Imports are lazy, so that `simref --help` does not load NumPy and OpenCV.
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'simref' has no attribute {name!r}")
    return getattr(import_module(f"simref.{_MODULE_BY_NAME[name]}"), name)
