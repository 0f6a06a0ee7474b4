"""Trains the generator and the segmenter together."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange

from simref.calibration.augmentation.examples import CropSampler, TrainingExample, to_tensor
from simref.calibration.training.batch_norm import insert_batch_norm
from simref.calibration.training.muon import Muon
from simref.core.errors import SimrefError
from simref.networks.graphs import Networks

LAYER_LEARNING_RATE = 0.014  # lower preserves more of the base model; higher suits frames unlike its scenes
ADAM_LEARNING_RATE_RATIO = 0.2  # for the biases and the first and last layers
WARM_UP_STEPS = 20
FREEZE_STATISTICS_FRACTION = 0.8  # of the steps; later ones use fixed batch statistics, as inspection does
LIKELIHOOD_SCALE = 0.1  # of a pixel, in the normaliser's units
BACKGROUND_WEIGHT = 8.0  # relative to the defects, which cover about 1/40 of the area
HARD_NEGATIVE_FRACTION = 0.002  # of the background pixels; a frame's verdict depends on its highest-scoring pixel


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """Stacked training examples, as (B, C, H, W). The images are normalised."""

    frame: Tensor
    target: Tensor
    weight: Tensor
    valid_mask: Tensor
    captured_reference: Tensor | None = None
    ignore_mask: Tensor | None = None  # None if no example has one


def collate_examples(examples: list[TrainingExample], normalise: Callable[[Tensor], Tensor]) -> Batch:
    references = [example.captured_reference for example in examples if example.captured_reference is not None]
    ignore_masks = [
        np.zeros_like(example.weight) if example.ignore_mask is None else example.ignore_mask.astype(np.float32)
        for example in examples
    ]
    return Batch(
        normalise(to_tensor([example.frame for example in examples])),
        normalise(to_tensor([example.target for example in examples])),
        to_tensor([example.weight for example in examples]),
        to_tensor([example.valid_mask for example in examples]),
        normalise(to_tensor(references)) if references else None,
        to_tensor(ignore_masks) if any(example.ignore_mask is not None for example in examples) else None,
    )


def compute_generator_loss(reference: Tensor, divergence: Tensor, batch: Batch) -> Tensor:
    """Return the reconstruction loss, with extra weight on synthetic defects.

    For a VAE it is the negative ELBO of the clean crop, in units of `LIKELIHOOD_SCALE`.

    The error is quadratic where small and linear where large, so an ambiguous feature is kept or removed, not
    attenuated.
    """
    error = F.smooth_l1_loss(reference, batch.target, reduction="none", beta=0.1) * batch.valid_mask
    defect_error = (error.mean(1, keepdim=True) * batch.weight).sum() / (batch.weight.sum() + 1e-6)
    return error.mean() + LIKELIHOOD_SCALE * divergence + 0.05 * defect_error


def _compute_label_weights(logit: Tensor, labelled: Tensor) -> Tensor:
    """Shift each label's weight to its highest-logit pixels: boxes and loose outlines also contain clean pattern."""
    likelihood = (logit.detach().clamp(-10, 10) / 2).exp() * labelled
    row_means = F.avg_pool2d(torch.cat([likelihood, labelled], 1), (1, 17), 1, (0, 8))
    mean_likelihood, mean_labelled = F.avg_pool2d(row_means, (17, 1), 1, (8, 0)).chunk(2, 1)
    return 1 - labelled + likelihood * mean_labelled / (mean_likelihood + 1e-9)


def compute_segmenter_loss(logit: Tensor, batch: Batch) -> Tensor:
    """Return the cross-entropy, balanced between defects and background, with extra weight on hard negatives."""
    weight = F.avg_pool2d(batch.weight, 2, ceil_mode=True)
    defect_mask = (weight > 0).float()
    if not batch.valid_mask.all():
        weight = weight * _compute_label_weights(
            logit, defect_mask * F.max_pool2d(1 - batch.valid_mask, 2, ceil_mode=True)
        )
    defect_loss = (F.softplus(-logit) * weight).sum() / (weight.sum() + 1e-6)
    negative_loss = F.softplus(logit)
    if batch.ignore_mask is not None:
        negative_loss = negative_loss * (1 - F.max_pool2d(batch.ignore_mask, 2, ceil_mode=True))
    # A positive next to a defect is an imprecise outline, not a wrong verdict, so it has a lower weight.
    dilated_mask = F.max_pool2d(defect_mask, 3, 1, 1)
    far_losses = (negative_loss * (1 - dilated_mask)).flatten()
    background_loss = far_losses.mean() + 0.3 * (negative_loss * (dilated_mask - defect_mask)).mean()
    return (
        defect_loss
        + BACKGROUND_WEIGHT * background_loss
        + 0.15 * far_losses.topk(max(1, int(HARD_NEGATIVE_FRACTION * len(far_losses)))).values.mean()
    )


class _NetworkTrainer:
    """One network and its optimisers."""

    def __init__(self, network: nn.Module, steps: int, learning_rate: float) -> None:
        self._network, self._steps, self._learning_rate = network, steps, learning_rate
        parameters = dict(network.named_parameters())
        muon_names = {
            name for name, value in parameters.items() if value.ndim == 4 and "stem" not in name and "head" not in name
        }
        self._muon = Muon([value for name, value in parameters.items() if name in muon_names], weight_decay=0.02)
        adam_parameters = [value for name, value in parameters.items() if name not in muon_names]
        self._adam = torch.optim.Adam(adam_parameters, betas=(0.9, 0.99), foreach=True)

    def run_step(self, loss: Tensor, step: int) -> None:
        if not loss.isfinite():
            raise SimrefError(f"training diverged at step {step}; try another --seed")
        loss.backward()
        nn.utils.clip_grad_norm_(self._network.parameters(), 1.0)
        learning_rate = self._learning_rate * min((step + 1) / WARM_UP_STEPS, 1, 1.5 * (1 - step / self._steps))
        self._adam.param_groups[0]["lr"] = learning_rate * ADAM_LEARNING_RATE_RATIO
        self._adam.step()
        self._muon.step(learning_rate)
        self._network.zero_grad()
        if step > FREEZE_STATISTICS_FRACTION * self._steps:
            self._network.eval()


def train_on_crops(
    networks: Networks, sampler: CropSampler, steps: int, rng: np.random.Generator, progress: bool = False
) -> None:
    """Fine-tune `networks` on one layer."""
    train_networks(
        networks,
        lambda: collate_examples(sampler.sample_batch(rng), networks.normaliser),
        steps,
        LAYER_LEARNING_RATE,
        progress,
    )


def train_networks(
    networks: Networks, get_next_batch: Callable[[], Batch], steps: int, learning_rate: float, progress: bool = False
) -> None:
    modules = nn.ModuleList([networks.generator, networks.segmenter])
    modules.to(memory_format=torch.channels_last)
    first_frames = get_next_batch().frame
    thread_count = torch.get_num_threads()
    with insert_batch_norm(modules, lambda: networks.segmenter(first_frames, networks.generator(first_frames))):
        # Each network gets one thread and half of the cores: networks this small gain little from a second core.
        torch.set_num_threads(max(1, thread_count // 2))
        try:
            _run_training_loop(networks, get_next_batch, steps, learning_rate, progress)
        finally:
            torch.set_num_threads(thread_count)
    modules.to(memory_format=torch.contiguous_format)


def _use_mixed_precision() -> torch.autocast:
    """Run convolutions in bfloat16 on a CPU with AMX, where a step is then a fifth faster. Others would emulate it."""
    return torch.autocast("cpu", torch.bfloat16, enabled=bool(torch.cpu.get_capabilities().get("amx_bf16")))


def _run_training_loop(
    networks: Networks, get_next_batch: Callable[[], Batch], steps: int, learning_rate: float, progress: bool
) -> None:
    generator_trainer, segmenter_trainer = (
        _NetworkTrainer(network, steps, learning_rate) for network in (networks.generator, networks.segmenter)
    )

    def run_segmenter_step(step: int, batch: Batch, reference: Tensor) -> Batch:
        reference = reference if batch.captured_reference is None else batch.captured_reference
        with _use_mixed_precision():
            logit = networks.segmenter(batch.frame, reference)
        segmenter_trainer.run_step(compute_segmenter_loss(logit, batch), step)
        return get_next_batch()

    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)) as executor:
        batch_futures = deque(executor.submit(get_next_batch) for _ in range(2))
        for step in trange(steps, desc="training", unit=" steps", disable=not progress, mininterval=2):
            batch = batch_futures.popleft().result()
            with _use_mixed_precision():
                reference, divergence = networks.generator.sample(batch.frame)
            # Detach, or the generator would learn to encode information for the segmenter in its reference.
            batch_futures.append(executor.submit(run_segmenter_step, step, batch, reference.detach()))
            generator_trainer.run_step(compute_generator_loss(reference, divergence, batch), step)
        for future in batch_futures:
            future.result()
