"""The whole learning loop, on a real daemon and recipe: stream, export, label, update, compare and reload."""

import csv
import json
import shutil
from collections import defaultdict
from dataclasses import replace

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from daemon_process import Daemon
from factories import read_results

from simref.cli import main
from simref.client import Sender
from simref.io.image_files import read_frame
from simref.simulator.sem import DEFECT_KINDS, Simulator

SHAPE = (256, 256)
NUISANCE_KIND = "scratch"
EXAMPLES_PER_KIND = 6
UPDATE_STEPS = 40


def run_command(*arguments):
    outcome = CliRunner().invoke(main, list(map(str, arguments)))
    assert outcome.exit_code == 0, outcome.output


def generate_defective_frames(simulator):
    """Return EXAMPLES_PER_KIND frames of each kind of defect, by frame_id."""
    frames_by_kind, index = defaultdict(list), 900
    while any(len(frames_by_kind[kind]) < EXAMPLES_PER_KIND for kind in DEFECT_KINDS["lines"]):
        frame, index = simulator.generate_frame(index, SHAPE, defective=True), index + 1
        frames_by_kind[frame.kind].append(frame)
    return {
        f"{kind}-{number}": frame
        for kind, frames in frames_by_kind.items()
        for number, frame in enumerate(frames[:EXAMPLES_PER_KIND])
    }


def generate_faint_frames(simulator, index=902):
    """Return one defect at a range of contrasts, so that any recipe misses some."""
    clean, defective = (simulator.generate_frame(index, SHAPE, is_defective) for is_defective in (False, True))
    return {
        f"faint-{weight:.2f}": replace(
            defective, pixels=cv2.addWeighted(defective.pixels, weight, clean.pixels, 1 - weight, 0), kind=None
        )
        for weight in np.arange(0.1, 0.4, 0.02)
    }


@pytest.mark.timeout(1800)  # it trains, which is slow on a loaded machine
def test_streamed_frames_teach_a_nuisance_a_miss_and_three_classes(recipe_path, tmp_path, connect_subscriber):
    simulator, link, labels = Simulator("lines", 0), tmp_path / "m1", tmp_path / "labels"
    faint_frames = generate_faint_frames(simulator)
    frames = generate_defective_frames(simulator) | faint_frames
    frames |= {f"clean-{index}": simulator.generate_frame(index, SHAPE) for index in range(4)}
    link.symlink_to(recipe_path)

    with Daemon(tmp_path / "daemon", recipes=[link], backend="openvino", clean_sample_fraction=1) as daemon:
        subscriber = connect_subscriber(daemon)

        def stream_frames():
            with Sender(daemon.frames, timeout=120) as sender:
                for frame_id, frame in frames.items():
                    sender.send(frame.pixels, frame_id=frame_id)
            return {result.frame_id: result for result in (subscriber.receive(120) for _ in frames)}

        before = stream_frames()
        miss_id = [frame_id for frame_id in faint_frames if before[frame_id].verdict == "clean"][-1]
        example_ids = [frame_id for frame_id, frame in frames.items() if frame.kind and before[frame_id].score > 1.5]
        daemon.wait_until(lambda: daemon.get_metric("simref_pixel_frames_total") == len(frames), "the pixels")
        run_command("export", daemon.state, "--out", tmp_path / "shift")
        run_command("suggest", tmp_path / "shift", "-o", labels, "--clean-too")

        # The simulator's ground truth corrects the suggested labels.
        class_rows = [("file", "x", "y", "class", "nuisance")]
        for record, image_path in zip(read_results(tmp_path / "shift"), sorted(labels.glob("images/*")), strict=True):
            frame_id, mask_path = record["frame_id"], labels / "masks" / f"{image_path.stem}.png"
            frame = frames[frame_id]
            assert np.array_equal(read_frame(image_path).pixels, frame.pixels)
            if frame_id in example_ids:
                defect = max(record["defects"], key=lambda defect: defect["score"])
                is_nuisance = frame.kind == NUISANCE_KIND
                class_rows.append((f"images/{image_path.name}", defect["x"], defect["y"], frame.kind, is_nuisance))
                cv2.imwrite(mask_path, frame.mask * (not is_nuisance))
            elif frame_id == miss_id or frame_id.startswith("clean"):
                cv2.imwrite(mask_path, frame.mask)
            else:
                image_path.unlink()
                mask_path.unlink()
        with (labels / "classes.csv").open("w", newline="") as file:
            csv.writer(file).writerows(class_rows)

        # Only the miss is trained on, so that a few steps suffice. The comparison has every label.
        new_recipe, miss_labels = tmp_path / "m1-b", tmp_path / "miss"
        for path in labels.glob(f"*/{list(frames).index(miss_id) + 1:06}-*"):
            (miss_labels / path.parent.name).mkdir(parents=True)
            shutil.copy(path, miss_labels / path.parent.name)
        options = "--labels", miss_labels, "--classes", labels / "classes.csv", "--steps", UPDATE_STEPS
        run_command("update", link, "-o", new_recipe, *options)
        run_command("compare", link, new_recipe, labels, "--out", tmp_path / "comparison")
        counts = json.loads((tmp_path / "comparison/comparison.json").read_text())["counts"]
        assert counts["defects_gained"] == 1 and counts["defects_lost"] == 0 and counts["false_alarms_lost"] > 0

        link.unlink()
        link.symlink_to(new_recipe)
        daemon.reload()
        after = stream_frames()
        assert daemon.get_metric("simref_nuisances_total", **{"class": NUISANCE_KIND}) > 0

    assert after[miss_id].verdict == "defective" and after[miss_id].recipe != before[miss_id].recipe
    assert {frames[frame_id].kind for frame_id in example_ids} == set(DEFECT_KINDS["lines"])
    for frame_id in example_ids:
        result, kind = after[frame_id], frames[frame_id].kind
        assert result.verdict == ("clean" if kind == NUISANCE_KIND else "defective"), frame_id
        assert kind in {detection.class_name for detection in (*result.defects, *result.nuisances)}, frame_id
