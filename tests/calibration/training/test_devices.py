import numpy as np
import pytest
import torch

from simref.calibration.augmentation.examples import CropSampler
from simref.calibration.data.layer_statistics import measure_layer
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.training.base_model import load_base
from simref.calibration.training.devices import select_device, train_with_workers
from simref.core.errors import SimrefError
from simref.networks.graphs import Networks
from simref.simulator.sem import Simulator


@pytest.mark.parametrize(
    ("name", "has_gpu", "expected"), [("auto", True, "cuda"), ("auto", False, "cpu"), ("cpu", True, "cpu")]
)
def test_select_device_takes_a_gpu_unless_the_cpu_is_requested(monkeypatch, name, has_gpu, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    assert select_device(name) == expected


@pytest.mark.parametrize(("name", "expected_message"), [("cuda", "use --device cpu"), ("tpu", "choose from auto")])
def test_select_device_rejects_a_missing_or_unknown_device(monkeypatch, name, expected_message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SimrefError, match=expected_message):
        select_device(name)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_depends_on_the_seed_and_not_on_the_worker_count(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no NVIDIA GPU")
    image = Simulator("lines").generate_frame(0, (128, 128)).pixels[..., None] / np.float32(255)
    sampler = CropSampler([CalibrationSample("frame", image)], measure_layer([image]))

    def train_weights(seed, worker_count):
        networks = Networks(channels=1)
        load_base(networks)
        train_with_workers(networks, sampler, 2, seed, device, worker_count, progress=False)
        return torch.nn.utils.parameters_to_vector(networks.segmenter.parameters())

    expected = train_weights(seed=0, worker_count=1)

    assert expected.device.type == "cpu"
    assert torch.equal(train_weights(seed=0, worker_count=2), expected)
    assert not torch.equal(train_weights(seed=1, worker_count=1), expected)
