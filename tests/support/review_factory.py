"""Writes journals with stored pixels, and runs the review application on them, for tests and benchmarks."""

import http.client
import json
import subprocess
import time
from contextlib import closing
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
from daemon_process import SIMREF, TIMEOUT_S, wait_until
from factories import WAFER_CONTEXT, make_inspected_frame

from simref.core.result import Result, number_defects
from simref.journal.pixel_files import StoredFrame, encode_stored_frame, get_pixel_path
from simref.journal.schema import JournalRow, Transaction, make_run_key
from simref.journal.writer import Journal
from simref.reporting.thumbnails import render_thumbnails

START_TIME = 1_767_225_600.0  # 2026-01-01
RECIPE = {"name": "m1", "sha256": "ab" * 32}


def make_site(die_x=0, boxes=(), context=None, **fields):
    """Return the frame and the result of one site of wafer W1, with numbered defects."""
    context = WAFER_CONTEXT | {"die_x": die_x} | (context or {})
    frame, result = make_inspected_frame(boxes, **{"recipe": RECIPE, "context": context} | fields)
    return frame, result.copy_with(defects=number_defects(result.defects))


def make_uninspected(verdict, **fields):
    return None, Result(verdict=verdict, reason="a reason", **fields)


def append_to_journal(state_directory, *outcomes, with_pixels=True, start_time=START_TIME, interval_s=1.0):
    """Store each (frame, result) as a daemon would. By default, `seq` counts from 0 in run "r"."""
    with closing(Journal(state_directory)) as journal:
        transaction = Transaction()
        for result_seq, (frame, result) in enumerate(outcomes, journal.last_result_seq + 1):
            row_time = start_time + result_seq * interval_s
            result = result.copy_with(
                result_seq=result_seq,
                time=datetime.fromtimestamp(row_time, UTC).isoformat(timespec="milliseconds"),
                source="sem",
                run=result.run or "r",
                seq=result_seq - 1 if result.seq is None else result.seq,
            )
            thumbnails = frame and render_thumbnails(frame, result)
            run_key, encoded = make_run_key("sem", result.run), thumbnails and msgspec.msgpack.encode(thumbnails)
            values = result.seq, result.count or 1, result.verdict, result.encode_header(), encoded
            transaction.rows.append(JournalRow(result_seq, row_time, run_key, *values))
            if frame and with_pixels:
                path = get_pixel_path(state_directory, result_seq)
                path.parent.mkdir(parents=True, exist_ok=True)
                reference = result.reference if thumbnails else None
                path.write_bytes(encode_stored_frame(StoredFrame(frame, reference, result.mask, "sample"), result))
        journal.commit(transaction)


def synchronise_service(service):
    """Do all that the service's background threads would."""
    for state in service.follower.states:
        state.next_pixel_scan, state.last_result_time = 0, time.monotonic()
    for run_task in service.follower.poll_sources, service.analyse_wafers, service.compute_features:
        while run_task():
            pass


def query_database(service, sql, *parameters):
    with service.database.begin_read() as connection:
        return [tuple(row) for row in connection.execute(sql, parameters)]


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        return json.loads(self.body)


class ReviewClient:
    """Sends requests to the application at the URL that it printed."""

    def __init__(self, printed_url):
        self.printed_url, url = printed_url, urlsplit(printed_url)
        self.origin, self.port, self.token = f"{url.scheme}://{url.netloc}", url.port, url.query.removeprefix("token=")

    def send_request(self, path, body=None, headers=None):
        """POST `body` as JSON, or else GET. `headers` replace the token."""
        headers = {"Authorization": f"Bearer {self.token}"} if headers is None else headers
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)) as connection:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def wait_for_defects(self, count, query=""):
        def get_ids():
            ids = self.send_request(f"/api/defect-ids?{query}").json.get("ids", [])
            return len(ids) == count and ids

        return wait_until(get_ids, f"{count} defects")


class ReviewProcess(ReviewClient):
    """`simref review` as a child process, on a free loopback port."""

    def __init__(self, database_directory, *arguments, program=SIMREF):
        command = [*program, "review", "--listen", "127.0.0.1:0", "--database", database_directory, *arguments]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        if not (printed_url := self.process.stdout.readline().strip()):
            raise RuntimeError(f"simref review exited with status {self.process.wait()}")
        super().__init__(printed_url)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
