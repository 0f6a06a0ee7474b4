"""PatchCore's projection and memory bank."""

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from simref.calibration.augmentation.examples import CropSampler, to_tensor
from simref.calibration.training.trainer import collate_examples
from simref.networks.graphs import Networks
from simref.networks.patchcore import Projection, compute_patch_features

BANK_SIZE = 1024
# The weight of the pattern's own covariance in the nuisance covariance: a bounded bank cannot cover all of the
# pattern's variation.
PATTERN_COVARIANCE_WEIGHT = 0.5
STEPS_PER_BATCH = 6


def select_coreset(points: Tensor, size: int) -> Tensor:
    """Select by greedy farthest-point sampling: (N, D) -> `size` indices, in O(N) memory."""
    squared_norms = points.square().sum(1)
    nearest_distances = torch.full_like(squared_norms, torch.inf)
    selected_indices = [int(squared_norms.argmin())]
    while len(selected_indices) < size:
        nearest_distances = torch.minimum(
            nearest_distances,
            torch.addmv(squared_norms, points, points[selected_indices[-1]], alpha=-2)
            + squared_norms[selected_indices[-1]],
        )
        selected_indices.append(int(nearest_distances.argmax()))
    return torch.tensor(selected_indices)


def fit_memory_bank(networks: Networks, sampler: CropSampler, rng: Generator, batch_count: int) -> None:
    """Fit the projection and a bank of reference patches, which excludes any defect that the generator removes."""
    clean, references, defects, shifts = _collect_patch_features(networks, sampler, rng, batch_count)
    # Queries come from noisy frames and references are denoised, so shift the references by the mean offset.
    offsets = clean - references
    references += offsets.mean(0)
    directions = _compute_discriminant_directions(
        shifts, offsets.T.cov() + PATTERN_COVARIANCE_WEIGHT * references.T.cov(), networks.spec.embedding_dimensions
    )
    mean, std = clean.mean(0), clean.std(0) + 0.1 * clean.std(0).mean() + 1e-6
    for features in (clean, references, defects):
        features.sub_(mean).div_(std)

    projection = networks.patchcore.projection = Projection(networks.spec.embedding_dimensions)
    directions = directions * std[:, None]
    projection.direct.weight.data.copy_((directions / ((clean @ directions).std() + 1e-6)).T[:, :, None, None])
    _train_projection(projection, clean, references, defects, STEPS_PER_BATCH * batch_count)
    with torch.no_grad():
        candidates = _project_features(projection, references)
        networks.patchcore.bank = candidates[select_coreset(candidates, BANK_SIZE)]
        for layer in (projection.direct, projection.hidden):  # fold in the standardisation, to accept raw features
            assert layer.bias is not None
            layer.weight /= std[:, None, None]
            layer.bias -= layer.weight.flatten(1) @ mean


@torch.no_grad()
def _collect_patch_features(
    networks: Networks, sampler: CropSampler, rng: Generator, batch_count: int
) -> tuple[Tensor, ...]:
    """Return four (patches, features) tensors.

    They hold the clean patches, their references, the patches with synthetic defects, and those defects' feature
    shifts.
    """

    def extract_features(x: Tensor) -> Tensor:
        return compute_patch_features(*networks.patchcore.backbone(x)).permute(0, 2, 3, 1).flatten(0, 2)

    feature_batches = []
    for _ in range(batch_count):
        examples = sampler.sample_batch(rng)
        frames = networks.normaliser(to_tensor([example.clean for example in examples]))
        batch = collate_examples(examples, networks.normaliser)
        references = networks.generator(frames) if batch.captured_reference is None else batch.captured_reference
        # A labelled defect also affects the neighbouring patches, through their receptive fields.
        valid_mask = F.max_pool2d(F.max_pool2d(1 - batch.valid_mask, 8, ceil_mode=True), 5, 1, 2).flatten() == 0
        defect_mask = valid_mask & (F.max_pool2d(batch.weight, 8, ceil_mode=True).flatten() > 0)
        clean, defects = extract_features(frames), extract_features(batch.frame)[defect_mask]
        feature_batches.append(
            (clean[valid_mask], extract_features(references)[valid_mask], defects, defects - clean[defect_mask])
        )
    return tuple(torch.cat(part) for part in zip(*feature_batches, strict=True))


def _compute_discriminant_directions(shifts: Tensor, nuisance_covariance: Tensor, count: int) -> Tensor:
    """Return the directions of greatest defect shift relative to the nuisance: (features, count)."""
    eigenvalues, eigenvectors = torch.linalg.eigh(nuisance_covariance.double())
    whitening = eigenvectors / (eigenvalues.clamp(min=0) + 1e-3 * eigenvalues.mean() + 1e-12).sqrt()
    # Normalise to unit length, so that faint and gross defects have equal weight.
    directions = F.normalize(shifts.double() @ whitening, dim=1)
    return (whitening @ torch.linalg.eigh(directions.T @ directions).eigenvectors[:, -count:]).float()


def _project_features(projection: Projection, features: Tensor) -> Tensor:
    return projection(features[None, None].permute(0, 3, 1, 2))[0, :, 0].T.contiguous()


def _train_projection(projection: Projection, clean: Tensor, references: Tensor, defects: Tensor, steps: int) -> None:
    """Train with a ranking loss: defect patches must lie further from a temporary bank than the furthest clean ones."""

    def sample_rows(features: Tensor, row_count: int) -> Tensor:
        return features[torch.randint(len(features), (row_count,))]

    optimiser = torch.optim.Adam(projection.parameters(), 2e-3)
    for step in range(steps):
        if step % 100 == 0:
            candidates = sample_rows(references, 12_000)
            bank_features = candidates[
                select_coreset(_project_features(projection, candidates).detach(), BANK_SIZE // 2)
            ]
        queries = _project_features(projection, torch.cat([sample_rows(clean, 1024), sample_rows(defects, 256)]))
        bank = _project_features(projection, bank_features)
        nearest_one_hot = F.one_hot(torch.cdist(queries.detach(), bank.detach()).argmin(1), len(bank)).float()
        # A matrix product replaces indexing, whose gradient is summed in a non-deterministic order.
        clean_distances, defect_distances = (
            ((queries - nearest_one_hot @ bank).square().sum(1) + 1e-6).log().split([1024, 256])
        )
        optimiser.zero_grad()
        F.softplus(2 * (clean_distances.topk(64).values[:, None] - defect_distances)).mean().backward()
        optimiser.step()
