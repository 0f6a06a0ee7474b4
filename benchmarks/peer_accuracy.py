"""Runs anomalib's PatchCore on a data set, and writes its scores in the format of `simref inspect`.

    PEER/bin/python benchmarks/peer_accuracy.py SET OUT

It needs the environment that `peer.py` describes. The model is ResNet-18 with a 1% bank, at native scale. The threshold
is the maximum score of the training frames that are held out of the bank. Coreset selection takes quadratic time, which
limits BANK_FRAME_COUNT.
"""

import json
import os
import sys
from pathlib import Path

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import cv2
import numpy as np
import openvino as ov
import torch
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from peer import FULL_PRECISION, TupleOutputs

BANK_FRAME_COUNT = 24
IMAGENET_STATISTICS = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)  # mean, std


def read_normalised_frame(path: Path) -> np.ndarray:
    pixels = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) / np.float32(255)
    return np.ascontiguousarray(((pixels - IMAGENET_STATISTICS[0]) / IMAGENET_STATISTICS[1]).transpose(2, 0, 1)[None])


@torch.no_grad()
def main(dataset: Path, output_directory: Path) -> None:
    torch.manual_seed(0)
    train_paths, test_paths = sorted(dataset.glob("train/good/*")), sorted(dataset.glob("test/*/*"))
    model = PatchcoreModel(["layer2", "layer3"], "resnet18", pre_trained=True).train()
    for path in train_paths[:BANK_FRAME_COUNT]:
        model(torch.from_numpy(read_normalised_frame(path)))
    model.subsample_embedding(0.01)

    example = read_normalised_frame(train_paths[0])
    graph = ov.convert_model(TupleOutputs(model).eval(), example_input=torch.from_numpy(example), input=example.shape)
    queue, scores = ov.AsyncInferQueue(ov.Core().compile_model(graph, "CPU", FULL_PRECISION)), {}
    queue.set_callback(lambda request, path: scores.update({path: request.get_output_tensor(0).data.item()}))
    for path in train_paths[BANK_FRAME_COUNT:] + test_paths:
        queue.start_async([read_normalised_frame(path)], path)
    queue.wait_all()

    threshold = max(scores[path] for path in train_paths[BANK_FRAME_COUNT:])
    lines = [json.dumps({"frame_id": str(path), "score": scores[path] / threshold}) + "\n" for path in test_paths]
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "results.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
