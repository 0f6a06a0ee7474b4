"""The recorder and the publisher, stepped in one thread on a real journal. One test runs the daemon as a process."""

import logging
import re
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import pytest
import tifffile
import zmq
from factories import WAFER_CONTEXT
from fake_inspector import CLASSIFIED, CLEAN, DEFECTIVE, UNINSPECTABLE, WAIT, Inspector, make_frame, query_journal
from mounts import mount_tmpfs

from simref.client import Sender
from simref.core.errors import SimrefError
from simref.daemon import klarf_publisher, mount_check, wafer_state, wafer_tracker
from simref.daemon.config import Config
from simref.daemon.klarf_publisher import KlarfPublisher
from simref.daemon.message import QueuedMessage
from simref.daemon.metrics import Metrics
from simref.daemon.overview_renderer import OverviewRenderer
from simref.daemon.recipe_registry import RecipeRegistry
from simref.daemon.recorder import Recorder
from simref.daemon.work_queue import WorkQueue
from simref.daemon.workers import WorkerPool
from simref.journal.schema import make_run_key
from simref.journal.writer import Journal
from simref.transport import wire

IMMEDIATELY_S, NEVER_S = 1e-9, 86_400


def make_context(wafer, site):
    return WAFER_CONTEXT | {"wafer": wafer, "die_x": site}


def encode_frame(seq, wafer, instruction=DEFECTIVE, run="r", **fields):
    fields = {"context": make_context(wafer, seq), "pixel_size_nm": 10} | fields
    return wire.encode_frame_message(make_frame(instruction), source="sem", run=run, seq=seq, **fields)


def encode_frames(seqs, wafer, **fields):
    return [encode_frame(seq, wafer, **fields) for seq in seqs]


def encode_wafer_end(sent_count, wafer, run="r"):
    return wire.encode_end_wafer_message("sem", run, sent_count, make_context(wafer, 0))


def queue_messages(queue, messages):
    for parts in messages:
        header = wire.read_header(parts, 2**20)
        queue.put_messages([QueuedMessage(header, make_run_key(header.source, header.run), 1, 0.0, parts[2])])


def take_klarfs(directory):
    """Delete the KLARFs, as a yield system does, and return each one's wafer, dies with a defect, and completeness."""
    klarfs = []
    for path in sorted(directory.glob("*.klarf"), key=lambda path: re.search(r"Z_(\d+)", path.name)[1]):
        text = path.read_text()
        rows = [line.split() for line in text.partition("DefectList")[2].partition(";")[0].splitlines()]
        dies = [int(row[3]) for row in rows if len(row) > 10 and int(row[9]) < 254]
        is_complete = not any(len(row) > 10 and int(row[9]) >= 254 for row in rows)
        assert is_complete != path.name.endswith("_incomplete.klarf")
        if dies:
            tiff_path = directory / re.search(r"TiffFileName (\S+);", text)[1]
            with tifffile.TiffFile(tiff_path) as tiff:
                assert len(tiff.pages) == len(dies)
            tiff_path.unlink()
        klarfs.append((re.search(r'WaferID "(.*)";', text)[1], sorted(dies), is_complete))
        path.unlink()
    return klarfs


class Pipeline:
    def __init__(self, directory, recipe_directory):
        self.state, self.output = directory / "state", directory / "klarf"
        self._recipes, self._stack = (str(recipe_directory),), ExitStack()
        self.close = self._stack.close

    def restart(self, wafer_idle_s=NEVER_S, is_publishing=True, **settings):
        self.close()
        self.config = Config(
            recipes=self._recipes,
            state=str(self.state),
            klarf_directory=str(self.output),
            wafer_idle_s=wafer_idle_s,
            results=f"ipc://{self.state.parent}/results",
            **settings,
        )
        self.journal = self._stack.enter_context(closing(Journal(self.state)))
        self.queue, self.metrics = WorkQueue(2**20), Metrics()
        if is_publishing:
            publisher = KlarfPublisher(self.config, self.journal, self.queue, self.metrics)
            self.publisher = self._stack.enter_context(closing(publisher))

    def record_messages(self, *messages):
        queue = WorkQueue(2**20)
        queue_messages(queue, messages)
        queue.close()
        overviews = OverviewRenderer()
        WorkerPool(queue, RecipeRegistry(self.config, Inspector), self.metrics, overviews, ()).run()
        with (
            zmq.Context() as context,
            closing(Recorder(context, self.config, None, self.journal, queue, self.metrics, overviews)) as recorder,
        ):
            recorder.run()

    def publish_klarfs(self, *messages):
        self.record_messages(*messages)
        for _ in range(2):  # the first pass changes wafers, and the second finds them idle
            while self.publisher.run_step():
                pass
        return take_klarfs(self.output)

    def get_metric(self, name, **labels):
        return self.metrics.registry.get_sample_value(name, labels)


@pytest.fixture
def pipeline(tmp_path_factory, recipe_directory):
    with closing(Pipeline(tmp_path_factory.mktemp("k"), recipe_directory)) as pipeline:  # ipc:// needs a short path
        pipeline.restart()
        yield pipeline


def test_end_message_publishes_only_its_wafer_and_only_once(pipeline, monkeypatch):
    monkeypatch.setattr(wafer_tracker, "BATCH_ROWS", 2)
    frames = [*encode_frames((0, 1), "A"), encode_frame(2, "A", CLEAN), *encode_frames((3, 4), "B")]
    assert pipeline.publish_klarfs(*frames) == []
    assert pipeline.publish_klarfs(encode_wafer_end(5, "A")) == [("A", [0, 1], True)]
    pipeline.restart()
    assert pipeline.publish_klarfs(encode_frame(1, "A"), encode_wafer_end(5, "A")) == []
    assert pipeline.publish_klarfs(encode_wafer_end(0, "B", run="operator")) == [("B", [3, 4], True)]
    assert list(pipeline.output.iterdir()) == []


def test_idle_wafer_is_published_and_later_frames_give_a_cumulative_klarf(pipeline):
    pipeline.restart(IMMEDIATELY_S)
    assert pipeline.publish_klarfs(*encode_frames((0, 1), "A")) == [("A", [0, 1], True)]
    assert pipeline.publish_klarfs(encode_frame(2, "A"), encode_frame(0, "A", CLEAN)) == [("A", [1, 2], True)]
    assert pipeline.publish_klarfs(wire.encode_end_message("sem", "r", 4)) == [("A", [1, 2], False)]


def test_wafer_is_not_idle_while_earlier_messages_are_queued(pipeline):
    pipeline.restart(IMMEDIATELY_S)
    queue_messages(pipeline.queue, [encode_frame(1, "A")])
    assert pipeline.publish_klarfs(encode_frame(0, "A")) == []


def test_ended_wafer_waits_for_its_missed_frames_and_is_complete_once_they_are_resent(pipeline):
    assert pipeline.publish_klarfs(*encode_frames((0, 2), "A"), encode_wafer_end(4, "A")) == []
    assert pipeline.publish_klarfs(*encode_frames((3, 1), "A")) == [("A", [0, 1, 2, 3], True)]


@pytest.mark.parametrize(
    ("messages", "expected_completeness"),
    [
        ([encode_wafer_end(3, "A")], [False, True]),
        ([encode_wafer_end(2, "A")], [True, False]),
        ([], [False, False]),
        ([encode_frame(2, "A", UNINSPECTABLE)], [False, True]),
        ([encode_frame(2, "A", recipe="absent", context=None)], [False, False]),
        ([encode_frame(2, "A", CLEAN, context=None)], [True, True]),
        ([encode_frame(2, "A", recipe="absent", context={"wafer": "A"}), encode_frame(2, "A", CLEAN)], [True, True]),
    ],
)
def test_frame_between_two_wafers_counts_against_each_that_it_may_belong_to(pipeline, messages, expected_completeness):
    pipeline.restart(IMMEDIATELY_S)
    frames = [*encode_frames((0, 1), "A"), *messages, encode_frame(3, "B"), encode_frame(4, "C")]
    assert [is_complete for *_, is_complete in pipeline.publish_klarfs(*frames)] == [*expected_completeness, True]


@pytest.mark.parametrize("was_followed", [False, True])
def test_pruned_results_make_a_wafer_incomplete(pipeline, was_followed):
    (pipeline.publish_klarfs if was_followed else pipeline.record_messages)(*encode_frames((0, 1), "A"))
    pipeline.record_messages(encode_frame(2, "A"))
    [(cutoff_time,)] = query_journal(pipeline.state, "SELECT max(time) FROM results")
    pipeline.journal.prune_oldest(2**30, cutoff_time)
    pipeline.restart(IMMEDIATELY_S)
    assert pipeline.publish_klarfs() == [("A", [2], False)]


@pytest.mark.parametrize("failing_step", ["copy", "image rename", "KLARF rename", "after the renames"])
def test_failure_at_any_step_and_a_restart_give_one_klarf(pipeline, monkeypatch, failing_step):
    pipeline.record_messages(encode_frame(0, "A"), encode_wafer_end(1, "A"))
    sync_count, rename = 0, Path.rename

    def sync_or_exit(directory):
        nonlocal sync_count
        sync_count += 1
        if sync_count == {"copy": 1, "KLARF rename": 2, "after the renames": 3}.get(failing_step):
            raise SystemExit

    def rename_or_exit(path, destination):
        if failing_step == "image rename":
            raise SystemExit
        rename(path, destination)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(klarf_publisher, "_sync_directory", sync_or_exit)
        patch.setattr(Path, "rename", rename_or_exit)
        pipeline.publisher.run_step()
    klarfs = take_klarfs(pipeline.output)
    pipeline.restart()
    assert klarfs + pipeline.publish_klarfs() == [("A", [0], True)]
    assert list(pipeline.output.iterdir()) == []


def test_unavailable_directory_is_reported_and_delays_the_klarf(pipeline):
    pipeline.output.touch()
    pipeline.record_messages(encode_frame(0, "A"), encode_wafer_end(1, "A"))
    with pytest.raises(OSError):
        pipeline.publisher.run_step()
    assert pipeline.get_metric("simref_klarf_failing") == 1
    pipeline.output.unlink()
    assert pipeline.publish_klarfs() == [("A", [0], True)] and pipeline.get_metric("simref_klarf_failing") == 0


def test_directory_of_an_unmounted_share_is_not_created_again(pipeline):
    assert pipeline.publish_klarfs(*encode_frames((0, 1), "A")) == []
    share = pipeline.output.rename(pipeline.output.with_name("share"))
    with pytest.raises(FileNotFoundError):
        pipeline.publish_klarfs(encode_wafer_end(2, "A"))
    assert pipeline.get_metric("simref_klarf_failing") == 1
    share.rename(pipeline.output)
    assert pipeline.publish_klarfs() == [("A", [0, 1], True)]


@pytest.mark.parametrize("has_damaged_state", [False, True])
def test_first_use_publishes_no_finished_wafer_but_all_of_one_in_progress(pipeline, has_damaged_state):
    pipeline.record_messages(encode_frame(0, "A"), encode_wafer_end(1, "A"), encode_frame(1, "B"))
    pipeline.restart(is_publishing=False)
    (pipeline.state / wafer_state.FILE_NAME).write_bytes(b"\xff" * 8192 * has_damaged_state)
    pipeline.restart()
    assert pipeline.publish_klarfs(encode_frame(2, "B"), encode_wafer_end(3, "B")) == [("B", [1, 2], True)]


def test_wafer_that_returns_after_the_continuation_period_is_a_new_inspection(pipeline):
    pipeline.restart(wafer_continuation_s=0)
    assert pipeline.publish_klarfs(encode_frame(0, "A")) == []
    assert pipeline.publish_klarfs(encode_frame(1, "A"), encode_wafer_end(2, "A")) == [("A", [0, 1], True)]
    assert pipeline.publish_klarfs(encode_frame(2, "A"), encode_wafer_end(3, "A")) == [("A", [2], True)]


def test_monitor_wafer_that_is_imaged_again_at_every_site_is_a_new_inspection(pipeline):
    seqs = count()

    def inspect_sites(instructions_by_site):
        frames = [
            encode_frame(next(seqs), "A", instruction, context=make_context("A", site))
            for site, instruction in instructions_by_site.items()
        ]
        return pipeline.publish_klarfs(*frames)

    pipeline.restart(IMMEDIATELY_S)
    assert inspect_sites({0: DEFECTIVE, 1: DEFECTIVE, 2: CLEAN}) == [("A", [0, 1], True)]
    assert inspect_sites({0: UNINSPECTABLE}) == [("A", [0, 1], True)]  # one site again is only an addition
    assert inspect_sites({1: CLEAN, 2: DEFECTIVE}) == [("A", [2], False)]
    assert inspect_sites({0: CLEAN, 1: UNINSPECTABLE, 2: CLEAN}) == [("A", [], False)]
    assert inspect_sites(dict.fromkeys((3, 4, 5, 6), DEFECTIVE)) == [("A", [3, 4, 5, 6], False)]


@pytest.mark.parametrize("is_in_fstab", [False, True])
def test_share_that_is_not_mounted_at_start_up_delays_the_klarf(pipeline, tmp_path, monkeypatch, is_in_fstab):
    (share := tmp_path / "yield share").mkdir()
    pipeline.output = share / "klarf"
    monkeypatch.setattr(mount_check, "FSTAB_PATH", tmp_path / "fstab")
    if is_in_fstab:
        mount_check.FSTAB_PATH.write_text(f"# a comment\n\n//host/yield {tmp_path}/yield\\040share cifs nofail 0 0\n")
    else:
        with mount_tmpfs(share):
            pipeline.restart()
            pipeline.publisher.run_step()
    pipeline.restart()

    with pytest.raises(SimrefError, match="yield share, which is not mounted"):
        pipeline.publish_klarfs(encode_frame(0, "A"), encode_wafer_end(1, "A"))
    assert pipeline.get_metric("simref_klarf_failing") == 1 and list(share.iterdir()) == []
    with mount_tmpfs(share):
        assert pipeline.publish_klarfs() == [("A", [0], True)]


def test_names_from_the_wire_cannot_leave_the_directory_or_collide(pipeline):
    pipeline.restart(IMMEDIATELY_S)
    wafers = "../../x", "晶圆", "ウエハ", "x" * 300
    assert len(pipeline.publish_klarfs(*(encode_frame(seq, wafer) for seq, wafer in enumerate(wafers)))) == 4


def test_wafer_without_locations_is_logged_and_counted(pipeline, caplog):
    pipeline.restart(IMMEDIATELY_S)
    with caplog.at_level(logging.WARNING):
        assert pipeline.publish_klarfs(encode_frame(0, "A", context={"Wafer ID": 7})) == []
    assert "wafer '7'" in caplog.text and "lacks" in caplog.text
    assert pipeline.get_metric("simref_klarf_wafers_total", outcome="unlocated") == 1


def test_daemon_that_is_killed_publishes_each_wafer_once(start_daemon, connect_push_socket, tmp_path):
    output = tmp_path / "klarf"
    daemon = start_daemon(klarf_directory=output, class_numbers={"bridge": 12})
    with Sender(daemon.frames, timeout=60) as sender:
        sender.send(make_frame(CLASSIFIED), context=make_context("A", 0), pixel_size_nm=10)
        sender.end_wafer(make_context("A", 0))
    daemon.wait_until(lambda: list(output.glob("*.klarf")), "the first KLARF")
    assert '12 "bridge"' in next(output.glob("*.klarf")).read_text()
    assert take_klarfs(output) == [("A", [0], True)]

    socket = connect_push_socket(daemon)
    socket.send_multipart(encode_frame(0, "B"))
    daemon.wait_until(lambda: daemon.get_metric("simref_frames_total") == 2, "the verdict")
    socket.send_multipart(encode_frame(1, "B", WAIT))
    query = "SELECT 1 FROM runs WHERE received = 2"
    daemon.wait_until(lambda: query_journal(daemon.state, query), "the frame's receipt")
    daemon.kill()
    daemon.configure(wafer_idle_s=1)
    daemon.start()
    daemon.wait_until(lambda: list(output.glob("*.klarf")), "the second KLARF")
    assert daemon.stop() == 0
    assert take_klarfs(output) == [("B", [0], False)] and list(output.iterdir()) == []
