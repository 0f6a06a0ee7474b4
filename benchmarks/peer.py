"""Times anomalib's models on OpenVINO. It runs in a separate environment:

    python -m venv PEER && PEER/bin/pip install "anomalib[openvino]==2.9.0" "torch<2.15"

OpenVINO's converter traces with `torch.jit`, which the latest torch lacks.

Only inference is timed, with no decoding, resizing or sockets, in OpenVINO's throughput mode. The time does not depend
on a memory bank's values, so the banks are random, and sized for 60 frames.

It prints "ready". Each line of stdin is then the seconds to time each model for, and each reply is frames/s as JSON.
"""

import json
import os
import sys
import time

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import nncf
import numpy as np
import openvino as ov
import torch
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from anomalib.models.image.stfpm.torch_model import STFPMModel

FULL_PRECISION = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "f32"}
SIDE_PX = 512
PATCH_COUNT = 60 * (SIDE_PX // 8) ** 2
FRAME = np.random.default_rng(0).standard_normal((1, 3, SIDE_PX, SIDE_PX), np.float32)


def create_patchcore(backbone: str, feature_count: int, bank_fraction: float) -> torch.nn.Module:
    model = PatchcoreModel(["layer2", "layer3"], backbone, pre_trained=False)
    model.memory_bank = torch.randn(int(PATCH_COUNT * bank_fraction), feature_count)
    return model


class TupleOutputs(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, frame: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        result = self.model(frame)
        return result.pred_score, result.anomaly_map


def create_infer_queues(module: torch.nn.Module, int8: bool) -> list[ov.AsyncInferQueue]:
    """Compile `module` with and without OpenVINO's fused loops (snippets), because simref is faster without them."""
    with torch.no_grad():
        model = ov.convert_model(TupleOutputs(module).eval(), example_input=torch.from_numpy(FRAME), input=FRAME.shape)
    if int8:
        model = nncf.quantize(model, nncf.Dataset([FRAME] * 2), subset_size=2)
    configs = FULL_PRECISION, FULL_PRECISION | {"SNIPPETS_MODE": "DISABLE"}
    return [ov.AsyncInferQueue(ov.Core().compile_model(model, "CPU", config)) for config in configs]


def measure_frames_per_s(queue: ov.AsyncInferQueue, seconds: float) -> float:
    def run_rounds(round_count: int) -> float:
        start = time.perf_counter()
        for _ in range(round_count * len(queue)):
            queue.start_async([FRAME], share_inputs=True)
        queue.wait_all()
        return round_count * len(queue) / (time.perf_counter() - start)

    return run_rounds(max(1, round(seconds * run_rounds(1) / len(queue))))


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print their progress to stdout
    models = {
        "PatchCore, ResNet-18, 1% bank, INT8": create_infer_queues(create_patchcore("resnet18", 384, 0.01), True),
        "STFPM, ResNet-18, INT8": create_infer_queues(STFPMModel(["layer1", "layer2", "layer3"], "resnet18"), True),
        "PatchCore, Wide ResNet-50, 10% bank, FP32": create_infer_queues(
            create_patchcore("wide_resnet50_2", 1536, 0.1), False
        ),
    }
    print("ready", file=replies, flush=True)
    for seconds in map(float, sys.stdin):
        rates = {
            name: max(measure_frames_per_s(queue, seconds / 2) for queue in queues) for name, queues in models.items()
        }
        print(json.dumps(rates), file=replies, flush=True)
