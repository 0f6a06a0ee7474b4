"""Trains the base model: `python -m simref.calibration.pretrain`.

It uses only procedural scenes and synthetic defects. The simulator's `lines` layer and all of the simulator's defects
are excluded, and so are the processes on which the tests and benchmarks run.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import torch

from simref.calibration.augmentation.examples import CropSampler
from simref.calibration.augmentation.scenes import sample_scene
from simref.calibration.data.layer_statistics import measure_layer
from simref.calibration.data.samples import CalibrationSample
from simref.calibration.training.base_model import BASE_WEIGHTS, save_base
from simref.calibration.training.devices import PREFETCHED_BATCH_COUNT, move_batch
from simref.calibration.training.parallel import map_in_workers
from simref.calibration.training.trainer import Batch, collate_examples, train_networks
from simref.networks.graphs import Networks
from simref.networks.normaliser import Normaliser

TEXTURE_FRACTION = 0.25
LEARNING_RATE = 0.035


def create_layer_sampler(index: int) -> CropSampler:
    image = sample_scene(TEXTURE_FRACTION, np.random.default_rng([0, index]))
    return CropSampler([CalibrationSample(str(index), image)], measure_layer([image]))


@dataclass(frozen=True, slots=True)
class MixedBatchSampler:
    """Draws batches in which each crop is from another layer. A batch depends only on its index."""

    samplers: list[CropSampler]
    batch_size: int

    def __call__(self, index: int) -> Batch:
        rng = np.random.default_rng([1, index])
        shape = self.samplers[rng.integers(len(self.samplers))].sample_shape(rng)
        batches = []
        for sampler_index in rng.integers(len(self.samplers), size=self.batch_size):
            sampler = self.samplers[sampler_index]
            normaliser = Normaliser(1).fit(sampler.layer.mean, sampler.layer.std)
            batches.append(collate_examples(sampler.sample_examples(shape, 1, rng), normaliser))
        field_names = ("frame", "target", "weight", "valid_mask")
        return Batch(**{name: torch.cat([getattr(batch, name) for batch in batches]) for name in field_names})


@click.command()
@click.option("--steps", default=14_000, show_default=True)
@click.option("--layers", default=1500, show_default=True, help="How many procedural scenes to train on.")
@click.option("--batch-size", default=6, show_default=True)
@click.option("--device", default="cpu", show_default=True, help="A torch device, such as cuda.")
@click.option("--workers", default=0, show_default=True, help="Processes that make the batches. They change no result.")
@click.option("--output", type=Path, default=BASE_WEIGHTS)
def main(steps: int, layers: int, batch_size: int, device: str, workers: int, output: Path) -> None:
    samplers = list(map_in_workers(create_layer_sampler, layers, workers))
    batches = map_in_workers(MixedBatchSampler(samplers, batch_size), steps + PREFETCHED_BATCH_COUNT, workers)
    torch.manual_seed(0)
    networks = Networks(channels=1).to(device)
    train_networks(networks, lambda: move_batch(next(batches), device), steps, LEARNING_RATE, sys.stderr.isatty())
    save_base(networks.cpu(), output)


if __name__ == "__main__":
    main()
