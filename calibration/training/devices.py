"""Selects the device that trains the networks, and trains on a GPU."""

import os
from copy import deepcopy
from dataclasses import dataclass, fields
from typing import Literal, get_args

import numpy as np
import torch

from simref.calibration.augmentation.examples import CropSampler
from simref.calibration.training.parallel import map_in_workers
from simref.calibration.training.trainer import (
    LAYER_LEARNING_RATE,
    Batch,
    collate_examples,
    train_networks,
    train_on_crops,
)
from simref.core.errors import SimrefError
from simref.networks.graphs import Networks
from simref.networks.normaliser import Normaliser

DeviceName = Literal["auto", "cpu", "cuda"]

MAX_WORKER_COUNT = 12
PREFETCHED_BATCH_COUNT = 3  # `train_networks` requests this many batches more than it has steps


def select_device(name: DeviceName) -> str:
    """Return "cpu" or "cuda"."""
    if name not in get_args(DeviceName):
        raise SimrefError(f'unknown device "{name}": choose from {", ".join(get_args(DeviceName))}')
    if name != "cpu" and torch.cuda.is_available():
        return "cuda"
    if name == "cuda":
        raise SimrefError(
            'device is "cuda", but torch finds no usable NVIDIA GPU; check nvidia-smi, or use --device cpu'
        )
    return "cpu"


def train_on_device(
    networks: Networks, sampler: CropSampler, steps: int, rng: np.random.Generator, device: str, progress: bool = False
) -> None:
    """Fine-tune `networks` on one layer. They are on the CPU before and afterwards."""
    if device == "cpu":  # training already occupies the cores, so workers would gain nothing
        train_on_crops(networks, sampler, steps, rng, progress)
    else:
        worker_count = min(max((os.process_cpu_count() or 1) - 2, 1), MAX_WORKER_COUNT)
        train_with_workers(networks, sampler, steps, int(rng.integers(1 << 63)), device, worker_count, progress)


def move_batch(batch: Batch, device: str) -> Batch:
    tensors = {field.name: getattr(batch, field.name) for field in fields(batch)}
    return Batch(**{name: tensor.to(device) for name, tensor in tensors.items() if tensor is not None})


@dataclass(frozen=True, slots=True)
class _IndexedBatchSampler:
    """Draws a batch that depends only on `seed` and its index, and not on the worker that draws it."""

    sampler: CropSampler
    normaliser: Normaliser
    seed: int

    def __call__(self, index: int) -> Batch:
        return collate_examples(self.sampler.sample_batch(np.random.default_rng([self.seed, index])), self.normaliser)


def train_with_workers(
    networks: Networks, sampler: CropSampler, steps: int, seed: int, device: str, worker_count: int, progress: bool
) -> None:
    """Train on `device`, with batches from `worker_count` processes. Their number does not change the result."""
    batch_sampler = _IndexedBatchSampler(sampler, deepcopy(networks.normaliser), seed)
    batches = map_in_workers(batch_sampler, steps + PREFETCHED_BATCH_COUNT, worker_count)
    networks.to(device)
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
            train_networks(networks, lambda: move_batch(next(batches), device), steps, LAYER_LEARNING_RATE, progress)
    except torch.OutOfMemoryError as error:
        raise SimrefError("the GPU has too little free memory for training; free some, or use --device cpu") from error
    finally:
        networks.cpu()
