from simref.journal import shadow_log
from simref.journal.shadow_log import RecipeOutcome, ShadowDifference, append_difference, read_differences


def append_differences(directory, result_seqs):
    outcome = RecipeOutcome("m1", "a", "clean", 0.5, None)
    fields = {"time": "t", "frame_id": None, "gained": [], "lost": [], "reclassified": []}
    for result_seq in result_seqs:
        append_difference(
            directory, ShadowDifference(result_seq=result_seq, serving=outcome, candidate=outcome, **fields)
        )
    return [difference.result_seq for difference in read_differences(directory)]


def test_log_keeps_two_files_of_the_newest_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(shadow_log, "MAX_FILE_BYTES", 1)
    assert append_differences(tmp_path, range(5)) == [3, 4]


def test_truncated_line_does_not_damage_the_next_one(tmp_path):
    (tmp_path / "shadow.jsonl").write_text('{"result_seq": 1, "ti')
    assert append_differences(tmp_path, [2]) == [2]
