"""Describes each defect with a pretrained network and with measurements."""

from collections.abc import Iterable, Iterator
from functools import cache
from importlib.resources import files
from itertools import batched
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import openvino as ov

from simref.backends.openvino import FP32_CONFIG, get_core
from simref.classification.measurements import measure_patches
from simref.classification.patches import DefectView, Patches, extract_patches, normalise_planes

# A recipe holds its own copy of the network. Any change to the patches or the measurements needs a new version.
FEATURE_VERSION = 1
NETWORK_FILE = "embedding.onnx"
BATCH_SIZE = 32  # keeps a batch's planes in the CPU cache


class Embeddings(NamedTuple):
    hidden: np.ndarray  # (n, 64): the network's last hidden layer
    morphology: np.ndarray  # (n, k): the square roots of the probabilities of the generic morphologies
    polarity: np.ndarray  # (n, 1): from -1, darker than the reference, to 1, brighter


class FeatureExtractor:
    """Runs on the CPU with every back end, so that a class does not depend on the device. It is thread-safe."""

    def __init__(self, network: bytes) -> None:
        """`network` is an ONNX model, as `simref.calibration.classes.pretrain` writes it."""
        self.network = network
        config = {"PERFORMANCE_HINT": "THROUGHPUT", "ENABLE_CPU_PINNING": False, **FP32_CONFIG}
        compiled = get_core().compile_model(get_core().read_model(network), "CPU", config)
        self._idle_requests: SimpleQueue[ov.InferRequest] = SimpleQueue()
        for _ in range(compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS") + 1):
            self._idle_requests.put(compiled.create_infer_request())
        # The lengths of the groups of a feature vector. The measurements follow them.
        hidden_size, logit_count = (output.partial_shape[1].get_length() for output in compiled.outputs)
        self.group_sizes = hidden_size, logit_count - 1, 1

    def compute_embeddings(self, patches: Patches) -> Embeddings:
        inputs = normalise_planes(patches.planes)
        request = self._idle_requests.get()
        try:
            # A major axis has no direction, so the outputs for both directions are averaged.
            request.start_async([np.concatenate([inputs, inputs[..., ::-1, ::-1]])], share_inputs=True)
            request.wait()
            hidden, logits = (tensor.data.reshape(2, len(inputs), -1).copy() for tensor in request.output_tensors)
        finally:
            self._idle_requests.put(request)
        odds = np.exp(logits[..., :-1] - logits[..., :-1].max(2, keepdims=True))
        probabilities = (odds / odds.sum(2, keepdims=True)).mean(0)
        return Embeddings(hidden.mean(0), np.sqrt(probabilities), np.tanh(logits[..., -1:].mean(0) / 2))

    def iter_batches(self, views: Iterable[DefectView]) -> Iterator[np.ndarray]:
        """Yield a feature vector for each of `views`, as the rows of arrays."""
        for batch in batched(views, BATCH_SIZE, strict=False):
            patches = extract_patches(batch)
            yield np.hstack([*self.compute_embeddings(patches), measure_patches(patches)])

    def compute_features(self, views: Iterable[DefectView]) -> np.ndarray:
        return np.concatenate(list(self.iter_batches(views)))


@cache
def get_default_extractor() -> FeatureExtractor:
    """Return the extractor with the network that this release ships."""
    return FeatureExtractor(files(__package__).joinpath(NETWORK_FILE).read_bytes())
