from simref.daemon.message import QueuedMessage
from simref.daemon.work_queue import WorkQueue
from simref.transport.wire import FrameIdentity


def make_messages(source, count, size_bytes=1):
    return [QueuedMessage(FrameIdentity(source=source, seq=seq), source, size_bytes, 0.0) for seq in range(count)]


def get_labels(messages):
    return [f"{message.identity.source}{message.identity.seq}" for message in messages]


def test_take_batch_serves_sources_round_robin():
    queue = WorkQueue(1000)
    queue.put_messages(make_messages("a", 100) + make_messages("b", 2))
    assert get_labels(queue.take_batch(6)[1]) == ["a0", "b0", "a1", "b1", "a2", "a3"]


def test_collect_finished_preserves_order_when_batches_finish_out_of_order():
    queue = WorkQueue(1000)
    queue.put_messages(make_messages("a", 2))
    first, second = queue.take_batch(1), queue.take_batch(1)
    queue.finish_batch(*second)
    assert list(map(get_labels, queue.collect_finished(10, timeout=0))) == [[], ["a0", "a1"]]
    queue.finish_batch(*first)
    assert get_labels(queue.collect_finished(10, timeout=0)[0]) == ["a0", "a1"]


def test_message_uses_capacity_until_it_is_released():
    queue = WorkQueue(100)
    queue.put_messages(make_messages("a", 1, size_bytes=500))
    queue.finish_batch(*queue.take_batch(1))
    finished, _ = queue.collect_finished(10, timeout=0)
    queue.close()
    assert queue.wait_for_capacity(timeout=0) == 0 and not queue.is_drained
    queue.release_messages(finished)
    assert queue.wait_for_capacity(timeout=0) == 100 and queue.is_drained and queue.take_batch(1) is None
