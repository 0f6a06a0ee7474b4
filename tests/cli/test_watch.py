from datetime import datetime

import pytest
from click.testing import CliRunner

import simref.client
from simref.cli import main
from simref.core.result import Defect, Result

TIME = "2026-07-06T08:20:26.123+00:00"


def make_defects(*class_names):
    return tuple(Defect(1, 1, (0, 0, 2, 2), 4, 2.0, class_name=name) for name in class_names)


RESULT_FIELDS = [
    {"verdict": "clean", "context": {"Lot ID": "A1", "wafer": 7, "x_um": 5.0}, "nuisances": make_defects("charging")},
    {"verdict": "defective", "context": {"lot": "B[1]"}, "defects": make_defects("hole", "bridge", "bridge")},
    {"verdict": "missed", "count": 2, "source": "sem-2"},
    {"verdict": "error"},
]


@pytest.fixture
def run_watch(monkeypatch):
    class FakeSubscriber(list):
        endpoint = "fake"

        def __init__(self, *arguments, **options):
            self += (
                Result(result_seq=index, time=TIME, frame_id="a.tif", journaled=True, **fields)
                for index, fields in enumerate(RESULT_FIELDS, 1)
            )

        def wait_connected(self):
            pass

        def __enter__(self):
            return self

        def __exit__(self, *exc_info):
            pass

    monkeypatch.setattr(simref.client, "Subscriber", FakeSubscriber)
    return lambda *arguments: CliRunner().invoke(main, ["watch", *arguments]).stdout.splitlines()


def test_watch_shows_time_lot_wafer_and_classes(run_watch):
    local_time = f"{datetime.fromisoformat(TIME).astimezone():%Y-%m-%d %H:%M:%S}"
    assert run_watch("--count", "2") == [
        f"     1  clean          a.tif  {local_time}  lot A1  wafer 7  1 nuisance(s): 1 charging",
        f"     2  defective      a.tif  {local_time}  lot B[1]  wafer -  3 defect(s): 2 bridge, 1 hole",
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--verdict error --verdict defective", "24"),
        ("--lot A*", "13"),
        ("--lot B[1] --verdict defective", "2"),
        ("--context wafer_id=7 --context wafer_id=8 --context x_um=5 --count 1", "1"),
        ("--class bridge --class charging", "12"),
        ("--source sem-?", "3"),
    ],
)
def test_watch_filters_results_without_reporting_gaps(run_watch, caplog, arguments, expected):
    assert "".join(line.split()[0] for line in run_watch(*arguments.split())) == expected
    assert "not received" not in caplog.text
