import cv2
import numpy as np
import pytest

from simref.core.care_areas import downsample_mask
from simref.inspection.postprocessing import _segment_defects_sparse, find_defects, segment_defects


def make_clean_maps(shape=(50, 60)):
    return np.full(shape, 0.3, np.float32), np.full(shape, -8, np.float32)


def test_find_defects_reports_frame_pixels_and_nanometres():
    fused, logit = make_clean_maps()
    fused[10:13, 20:25] = 2

    detections = find_defects(fused, logit, (5, 7, 120, 100), (120, 130), pixel_size_nm=0.5)

    [defect] = detections.defects
    assert (defect.box, defect.area_px, defect.x, defect.y, detections.score) == ((45, 27, 10, 6), 60, 49.5, 29.5, 2)
    assert (defect.width_nm, defect.height_nm, defect.area_nm2) == (5, 3, 15)
    assert (
        detections.mask.shape == (120, 130)
        and detections.mask[27:33, 45:55].all()
        and np.count_nonzero(detections.mask) == 60
    )


def test_segmenter_delineates_a_defect_with_a_broad_fused_response():
    fused, logit = make_clean_maps()
    fused[14:30, 14:30], logit[20:24, 20:24] = 1.5, 6

    assert [d.box for d in find_defects(fused, logit, (0, 0, 120, 100), (100, 120)).defects] == [(40, 40, 8, 8)]


@pytest.mark.parametrize(("score", "expected_box"), [(3, (40, 40, 8, 8)), (1.5, (32, 32, 24, 24))])
def test_low_logit_pixels_join_a_weak_defect_but_not_a_strong_one(score, expected_box):
    fused, logit = make_clean_maps()
    fused[16:28, 16:28], logit[16:28, 16:28], logit[20:24, 20:24] = score, 1, 6

    assert [d.box for d in find_defects(fused, logit, (0, 0, 120, 100), (100, 120)).defects] == [expected_box]


@pytest.mark.parametrize(("feature_logit", "expected_width"), [(0.4, 24), (4, 100)])
def test_defect_includes_an_adjacent_feature_only_at_a_confident_logit(feature_logit, expected_width):
    fused, logit = make_clean_maps()
    fused[20:30, 5:55], logit[20:30, 5:55] = 0.7, feature_logit
    fused[24:26, 5:7], logit[24:26, 5:7] = 1.1, 4

    assert [d.box[2] for d in find_defects(fused, logit, (0, 0, 120, 100), (100, 120)).defects] == [expected_width]


@pytest.mark.parametrize("segmented", [False, True])
def test_find_defects_excludes_the_tail_of_a_broad_response(segmented):
    fused, logit = make_clean_maps()
    distance = np.hypot(*np.ogrid[-25:25, -30:30])
    fused[:], logit[distance < 2] = 2 - distance / 16, 6 if segmented else -8

    [defect] = find_defects(fused, logit, (0, 0, 120, 100), (100, 120)).defects
    assert defect.area_px < (fused > 1).sum()  # a quarter of the area above the threshold: each map element covers 4 px


def test_find_defects_reports_no_ring_around_a_strong_defect():
    fused, logit = make_clean_maps((128, 128))
    edge_distance = np.hypot(*np.ogrid[-64:64, -64:64]) - 30
    fused[:], logit[edge_distance < 0] = 5.5 * np.exp(-edge_distance.clip(0) / 15), 10

    [defect] = find_defects(fused, logit, (0, 0, 256, 256), (256, 256)).defects
    assert defect.area_px == 4 * (edge_distance < 0).sum()
    assert find_defects(fused, logit, (0, 0, 256, 256), (256, 256), min_defect_px=200).score <= 1


def test_large_defect_with_low_interior_logits_is_one_component():
    fused, logit = make_clean_maps((128, 128))
    fused[30:90, 30:90], logit[30:90, 30:90] = 4, 1
    logit[35:90:16, 35:90:16] = 2.5

    assert [d.area_px for d in find_defects(fused, logit, (0, 0, 256, 256), (256, 256)).defects] == [120 * 120]


def test_defects_below_min_defect_px_are_excluded_from_list_and_score():
    fused, logit = make_clean_maps()
    fused[10:12, 10:12] = 3

    detections = find_defects(fused, logit, (0, 0, 120, 100), (100, 120), min_defect_px=5)

    assert (detections.defects, detections.mask, detections.score) == ((), None, pytest.approx(0.3))


@pytest.mark.parametrize("seed", range(40))
def test_mask_matches_the_defect_list_and_the_care_mask(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(32, 70, 2).tolist()
    care_mask = rng.random((height, width)) < 0.7
    fused = rng.random(downsample_mask(care_mask, 2).shape, np.float32) * 1.05 * downsample_mask(care_mask, 2)
    logit = rng.normal(-2, 2, fused.shape).astype(np.float32)

    detections = find_defects(fused, logit, (0, 0, width, height), (height, width), care_mask)

    assert detections.score > 1 and all(defect.score > 1 for defect in detections.defects)
    assert sum(defect.area_px for defect in detections.defects) == np.count_nonzero(detections.mask)
    assert not detections.mask[~care_mask].any()


@pytest.mark.parametrize("seed", range(5))
def test_defect_geometry_matches_opencv_statistics_of_the_mask(seed):
    rng = np.random.default_rng(seed)
    fused, logit = make_clean_maps((90, 120))
    logit[cv2.GaussianBlur(rng.normal(size=fused.shape), (0, 0), 2) > 0.2] = 6
    fused[logit > 0] = 3

    detections = find_defects(fused, logit, (3, 5, 239, 179), (190, 250))

    _, _, stats, centroids = cv2.connectedComponentsWithStats(detections.mask)
    expected = [(*row, *centroid.round(2)) for row, centroid in zip(stats[1:], centroids[1:], strict=True)]
    assert len(expected) > 10
    assert sorted((*d.box, d.area_px, d.x, d.y) for d in detections.defects) == sorted(expected)


def test_chunked_segmentation_matches_whole_map_segmentation():
    rng = np.random.default_rng(0)
    fused, logit = (cv2.GaussianBlur(rng.standard_normal((200, 2400), np.float32), (0, 0), 8) for _ in range(2))
    fused, logit = np.abs(fused / fused.std()), 3 * logit / logit.std()

    detections = find_defects(fused, logit, (0, 0, 4800, 400), (400, 4800))

    actual, expected = detections.mask[::2, ::2] > 0, segment_defects(fused, logit)
    assert expected[actual].all() and actual[expected & (fused > 1)].all()


@pytest.mark.parametrize("seed", range(10))
def test_sparse_segmentation_matches_dense_segmentation(seed):
    rng = np.random.default_rng(seed)
    fused, logit = make_clean_maps((600, 600))
    logit += rng.normal(0, 4, logit.shape).astype(np.float32)
    for x, y in rng.integers(600, size=(4, 2)).tolist():
        cv2.circle(fused, (x, y), int(rng.integers(3, 40)), float(rng.uniform(1.5, 6)), -1)
    fused = cv2.GaussianBlur(fused, (0, 0), 4)
    if seed % 2:  # clean pattern that scores near the threshold, with a confident logit only in a band
        fused = np.maximum(fused, rng.uniform(0.3, 0.99, fused.shape).astype(np.float32))
        logit[100:] = logit[100:].clip(max=2.9)

    assert (_segment_defects_sparse(fused, logit) == segment_defects(fused, logit)).all()


def test_defects_below_the_frame_threshold_are_listed_only_beside_one_above_it():
    fused, logit = np.zeros((100, 100), np.float32), np.full((100, 100), -9, np.float32)
    fused[10:13, 10:13], fused[70:78, 70:78] = 2.5, 1.125
    logit[fused > 0] = 5
    arguments = fused, logit, (0, 0, 200, 200), (200, 200)

    assert [defect.score for defect in find_defects(*arguments, frame_threshold=1.25).defects] == pytest.approx(
        [2, 0.9]
    )
    detections = find_defects(*arguments, min_defect_px=10, frame_threshold=1.25)
    assert (detections.defects, detections.score) == ((), pytest.approx(0.9))
