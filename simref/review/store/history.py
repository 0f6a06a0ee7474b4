"""Queries on the log of judgements."""

import sqlite3


def list_actions(connection: sqlite3.Connection, before: int | None, limit: int) -> list[sqlite3.Row]:
    """Return the actions with an id below `before`, newest first."""
    query = """
        SELECT actions.*, count(*) AS defect_count, min(class_name) AS class_name,
            json_group_array(defect_id) AS defect_ids
        FROM (SELECT * FROM actions WHERE id < ? ORDER BY id DESC LIMIT ?) AS actions
        JOIN judgements ON action_id = actions.id GROUP BY actions.id ORDER BY actions.id DESC
    """
    return connection.execute(query, (before or 2**63 - 1, limit)).fetchall()


def list_frame_judgements(connection: sqlite3.Connection, frame_id: int) -> list[sqlite3.Row]:
    """Return every judgement on the frame's defects, including those that were undone, newest first."""
    query = """
        SELECT actions.*, defect_id, judgements.class_name, judgements.is_nuisance, mask
        FROM defects JOIN judgements ON defect_id = defects.id JOIN actions ON actions.id = action_id
        WHERE frame_id = ? ORDER BY judgements.id DESC
    """
    return connection.execute(query, (frame_id,)).fetchall()
