from fault_injection import run_fault_injection


def test_daemon_journals_one_verdict_per_frame_under_all_injected_faults(recipe_path, tmp_path):
    audit = run_fault_injection(
        recipe_path, tmp_path, frame_count=3000, kill_count=2, reload_count=2, full_disk_count=2
    )

    assert audit.problems == []
    assert audit.verdicts.total() == 3000
    assert all(audit.verdicts[verdict] for verdict in ("clean", "error", "missed"))
    assert audit.published_count and audit.run_count > 10
    assert audit.retried_count and audit.unstored_count
