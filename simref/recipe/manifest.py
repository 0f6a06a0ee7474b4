"""Loads a recipe: the directory that calibration writes for one layer and imaging set-up."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from simref.core.errors import RecipeError
from simref.core.frame import CareAreas, RecipeImageArea
from simref.core.result import DETECTORS
from simref.quality.checks import QualityLimits
from simref.recipe.defect_classes import DefectClass, validate_classes
from simref.recipe.graph_spec import GRAPHS
from simref.recipe.network_spec import FORMAT_1_NETWORKS, NetworkSpec
from simref.recipe.noise_compensation import NoiseCompensation
from simref.recipe.tail_model import TailModel

FORMAT_VERSION = 2
READABLE_FORMATS = (1, FORMAT_VERSION)
MANIFEST_FILE = "recipe.json"
WEIGHTS_FILE = "weights.safetensors"
PROBES_FILE = "probes.npz"
FRAMES_FILE = "frames.safetensors"  # read only by `update`
CLASSIFIER_FILE = "classifier.npz"  # only in a recipe with classes
CLASS_EXAMPLES_FILE = "class_examples.npz"  # likewise, and read only by `update`
VARIANTS = ("fp32", "fp16", "int8")

GeneratorKind = Literal["inpaint", "vae"]
Probability = Annotated[float, msgspec.Meta(gt=0, lt=1)]


class IntensityLevels(msgspec.Struct, frozen=True):
    """The calibration frames' grey levels, as fractions of full scale."""

    mean: float
    spread: float  # standard deviation
    bits: int  # the significant bits of their uint16 pixels; 16 if no frame was uint16


class TailModels(msgspec.Struct, frozen=True):
    """One model for each channel of the `cells` tensor, in channel order."""

    difference: TailModel
    segmenter: TailModel
    patchcore: TailModel
    fused: TailModel


class RecipeManifest(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: int = FORMAT_VERSION
    # The next five fields are user-editable.
    false_alarm_rate: Probability
    min_defect_px: Annotated[int, msgspec.Meta(ge=0)] = 0
    care: CareAreas = CareAreas()
    pixel_size_nm: Annotated[float, msgspec.Meta(gt=0)] | None = None
    classes: tuple[DefectClass, ...] = ()  # each one's `number` and `nuisance`; the names are the classifier's

    image_area: RecipeImageArea | None = None
    pixel_aspect_ratio: Annotated[float, msgspec.Meta(gt=0)] = 1.0  # for frames that state no pixel size
    channels: int
    generator: GeneratorKind = "inpaint"
    reference: Literal["simulated", "captured"] = "simulated"  # the kind used in calibration
    bank_size: int
    # Format 1 does not store the next three fields. Their defaults are its values.
    networks: NetworkSpec = FORMAT_1_NETWORKS
    graphs: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = msgspec.field(default_factory=GRAPHS.copy)
    detectors: tuple[str, ...] = DETECTORS  # in the channel order of the `cells` tensor
    levels: IntensityLevels
    tails: TailModels
    noise_compensation: NoiseCompensation | None = None
    imaging: QualityLimits
    calibration: dict[str, Any] = {}  # settings and inputs; informational only
    files: dict[str, str] = {}  # SHA-256 by file name

    def __post_init__(self) -> None:
        validate_classes(self.classes)


class _FormatHeader(msgspec.Struct):
    format: int


def get_graph_file_name(name: str, variant: str) -> str:
    return f"{name}.onnx" if variant == "fp32" else f"{name}.{variant}.onnx"


def compute_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


REQUIRED_FILES = (
    WEIGHTS_FILE,
    PROBES_FILE,
    *(get_graph_file_name(name, variant) for name in GRAPHS for variant in VARIANTS),
)


@dataclass(frozen=True, slots=True)
class Recipe:
    name: str  # the directory name
    path: Path
    sha256: str  # of the manifest, which contains the other files' hashes
    manifest: RecipeManifest

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Recipe:
        """Read the manifest at `path`, and verify the SHA-256 of each of REQUIRED_FILES."""
        # A symlink keeps its own name, so that it can be retargeted to a new recipe without reconfiguring senders.
        name, directory = Path(os.path.normpath(Path(path).absolute())).name, Path(path).resolve()
        try:
            manifest_bytes = (directory / MANIFEST_FILE).read_bytes()
            manifest_text = manifest_bytes.decode("utf-8-sig")
            if (version := msgspec.json.decode(manifest_text, type=_FormatHeader).format) not in READABLE_FORMATS:
                raise RecipeError(
                    f'recipe "{path}" has format {version}, but the newest known is {FORMAT_VERSION}; upgrade simref'
                )
            manifest = msgspec.json.decode(manifest_text, type=RecipeManifest)
            if (manifest.graphs, manifest.detectors) != (GRAPHS, DETECTORS):
                raise RecipeError(
                    f'recipe "{path}" has graphs {manifest.graphs} and detectors {manifest.detectors}, '
                    "which this version cannot run; upgrade simref"
                )
            for file_name in (*REQUIRED_FILES, CLASSIFIER_FILE) if manifest.classes else REQUIRED_FILES:
                if compute_sha256(directory / file_name) != manifest.files.get(file_name):
                    raise RecipeError(f'recipe "{path}" is damaged: {file_name} does not match its hash; copy it again')
        except OSError as error:
            raise RecipeError(f'"{path}" is not a complete recipe: {error.filename}: {error.strerror}') from error
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RecipeError(f'recipe "{path}" has an invalid {MANIFEST_FILE}: {error}') from error
        return cls(name, directory, hashlib.sha256(manifest_bytes).hexdigest(), manifest)

    def get_graph_path(self, name: str, variant: str = "fp32") -> Path:
        return self.path / get_graph_file_name(name, variant)
