import sqlite3

import pytest
from journal_factory import write_results

from simref.core.result import Defect
from simref.journal.file_reader import JournalFile
from simref.journal.tail import open_tail


def test_tail_reads_by_result_seq_and_numbers_the_defects_of_earlier_releases(tmp_path):
    write_results(tmp_path, 10, {"seq": 0}, {"seq": 0, "defects": (Defect(1, 1, (0, 0, 2, 2), 4, 2.0),) * 2})
    write_results(tmp_path, 20, {"seq": 1})
    with open_tail(tmp_path) as tail:
        assert [result.result_seq for result, _ in tail.read_entries(after=1)] == [2, 3]
        assert [defect.id for defect in tail.read_entry(2)[0].defects] == [1, 2] and tail.read_entry(4) is None
        assert [tail.find_result_seq_before(time) for time in (5, 15, 25)] == [0, 2, 3]


def test_reader_does_not_create_a_journal_that_was_renamed_meanwhile(tmp_path):
    with pytest.raises(sqlite3.OperationalError):
        JournalFile(tmp_path / "journal.sqlite")
    assert list(tmp_path.iterdir()) == []
