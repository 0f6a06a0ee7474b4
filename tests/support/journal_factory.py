"""Writes, damages and reads journals without a daemon."""

from contextlib import closing

from simref.core.result import Result
from simref.journal.reader import Selection, read_journals
from simref.journal.schema import FILE_NAME, ContextSpan, JournalRow, RunRow, Transaction, make_run_key, make_wafer_key
from simref.journal.writer import Journal

PAGE_BYTES = 4096


def make_transaction(last_result_seq, time, *results, runs=None):
    """Each of `results` is a dict of the fields that differ from those of a clean frame in run "r"."""
    transaction = Transaction(
        runs={make_run_key("sem", run): RunRow(time, state) for run, state in (runs or {}).items()}
    )
    for result_seq, fields in enumerate(results, last_result_seq + 1):
        result = Result(**{"verdict": "clean", "source": "sem", "run": "r", "result_seq": result_seq} | fields)
        run_key, header = make_run_key(result.source, result.run), result.encode_header()
        transaction.rows.append(
            JournalRow(result_seq, time, run_key, result.seq, result.count or 1, result.verdict, header, None)
        )
    return transaction


def write_results(state_directory, time, *results, runs=None):
    with closing(Journal(state_directory)) as journal:
        journal.commit(make_transaction(journal.last_result_seq, time, *results, runs=runs))


def write_span(state_directory, start, stop, context):
    with closing(Journal(state_directory)) as journal:
        journal.commit(Transaction(spans=[ContextSpan(make_run_key("sem", "r"), start, make_wafer_key(context), stop)]))


def damage_page(state_directory, marker):
    """Overwrite the last page that contains the bytes `marker`. Earlier pages may hold stale copies of its rows."""
    with (state_directory / FILE_NAME).open("r+b") as file:
        file.seek(file.read().rindex(marker) // PAGE_BYTES * PAGE_BYTES)
        file.write(b"\xff" * PAGE_BYTES)


def read_results(*state_directories, **selection):
    return [result for result, _ in read_journals(state_directories, Selection(**selection))]


def read_verdicts(*state_directories, **selection):
    return [(result.verdict, result.seq, result.count) for result in read_results(*state_directories, **selection)]


def prune_journal(state_directory, max_bytes, cutoff_time):
    with closing(Journal(state_directory)) as journal:
        while journal.prune_oldest(max_bytes, cutoff_time):
            pass
        return journal.get_used_bytes()
