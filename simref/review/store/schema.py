"""The tables of the review database. Times are POSIX seconds, and positions are in µm from a die's lower left corner.

The format is released: a change needs a new FORMAT_VERSION and a migration.
"""

FORMAT_VERSION = 1
APPLICATION_ID = 0x53524556  # "SREV"
FILE_NAME = "review.sqlite"
NUISANCE_CLASS = "nuisance"

_RESULT_TABLES = """
CREATE TABLE sources (                -- a directory gets a new row when its contents are replaced
    id INTEGER PRIMARY KEY,
    path BLOB NOT NULL,
    kind TEXT NOT NULL,               -- journal or output
    cursor INTEGER NOT NULL,          -- the last result_seq or line number that was imported
    fingerprint TEXT NOT NULL         -- changes if the contents are replaced
) STRICT;
CREATE TABLE recipes (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    path BLOB,                        -- this and the next two are NULL until the recipe's directory has been seen
    false_alarm_rate REAL,
    tail_model TEXT,                  -- JSON; that of the fused score
    UNIQUE (name, sha256)
) STRICT;
CREATE TABLE setups (                 -- the frames of one setup share a threshold
    id INTEGER PRIMARY KEY,
    recipe_id INTEGER NOT NULL REFERENCES recipes,
    false_alarm_rate REAL NOT NULL,   -- 0 if the results do not state it
    area_px INTEGER NOT NULL,
    frame_count INTEGER NOT NULL DEFAULT 0,  -- of current frames; triggers maintain it
    UNIQUE (recipe_id, false_alarm_rate, area_px)
) STRICT;
CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE          -- [source, run] as JSON
) STRICT;
CREATE TABLE wafers (                 -- one wafer at one step, or one day's frames that name no wafer
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    lot TEXT NOT NULL,
    name TEXT NOT NULL,
    step TEXT NOT NULL,
    day TEXT NOT NULL,                -- empty unless `name` is
    geometry TEXT,                    -- JSON, from the first frame that has a location
    first_time REAL NOT NULL DEFAULT 1e12,
    last_time REAL NOT NULL DEFAULT 0,
    imported_at REAL NOT NULL DEFAULT 0,
    -- Triggers maintain these from the current frames and defects.
    inspected_count INTEGER NOT NULL DEFAULT 0,
    uninspected_count INTEGER NOT NULL DEFAULT 0,
    area_um2 REAL NOT NULL DEFAULT 0,
    defect_count INTEGER NOT NULL DEFAULT 0,
    nuisance_count INTEGER NOT NULL DEFAULT 0,
    reviewed_count INTEGER NOT NULL DEFAULT 0,
    revision INTEGER NOT NULL DEFAULT 0,
    -- The analysis maintains these. They are stale while analysed_revision differs from revision.
    analysed_revision INTEGER NOT NULL DEFAULT 0,
    unattributed_count INTEGER NOT NULL DEFAULT 0,  -- missing frames that name no wafer, and may be of this one
    centre REAL,                      -- defects per cm², or per frame if area_um2 is 0
    upper_limit REAL,
    excursion TEXT,
    UNIQUE (lot, name, step, day)
) STRICT;
CREATE INDEX wafers_by_time ON wafers (last_time);
CREATE TABLE wafer_runs (             -- a wafer's frames in a run lie in [first_seq, last_seq]
    wafer_id INTEGER NOT NULL REFERENCES wafers,
    run_id INTEGER NOT NULL REFERENCES runs,
    first_seq INTEGER NOT NULL,
    last_seq INTEGER NOT NULL,
    PRIMARY KEY (wafer_id, run_id)
) STRICT, WITHOUT ROWID;
CREATE INDEX wafer_runs_by_run ON wafer_runs (run_id);
CREATE TABLE frames (                 -- one result
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    source_id INTEGER NOT NULL REFERENCES sources,
    source_index INTEGER,             -- the result_seq or the line number; NULL if the source lost the result
    digest INTEGER NOT NULL,          -- of the fields that identify the result
    time REAL NOT NULL,
    wafer_id INTEGER NOT NULL REFERENCES wafers,
    setup_id INTEGER REFERENCES setups,
    run_id INTEGER REFERENCES runs,
    seq INTEGER,
    last_seq INTEGER,
    frame_count INTEGER NOT NULL,     -- without the frames of a `missed` result that were sent again
    verdict TEXT NOT NULL,
    is_inspected INTEGER NOT NULL,
    score REAL,
    acquired_at REAL,
    site_key INTEGER,                 -- a hash of the anchor pixel, and of the strip of the wafer that has site_x_um
    site_x_um REAL,                   -- the anchor's position, from the lower left corner of die (0, 0)
    site_y_um REAL,
    die_x INTEGER,
    die_y INTEGER,
    left_um REAL,
    bottom_um REAL,
    width_um REAL,
    height_um REAL,
    area_um2 REAL NOT NULL,
    has_pixels INTEGER NOT NULL,
    is_current INTEGER NOT NULL       -- 0 once a later result has superseded it
) STRICT;
CREATE INDEX frames_by_time ON frames (time, digest);
CREATE INDEX frames_by_site ON frames (wafer_id, site_key, site_y_um);
CREATE INDEX frames_by_seq ON frames (run_id, seq) WHERE run_id IS NOT NULL;
CREATE INDEX frames_by_source ON frames (source_id, source_index);
CREATE INDEX frames_by_score ON frames (setup_id, score) WHERE is_current;
CREATE INDEX frames_by_verdict ON frames (verdict, time) WHERE verdict != 'clean';
CREATE INDEX uninspected_frames ON frames (run_id, last_seq) WHERE is_current AND NOT is_inspected;
CREATE INDEX frames_with_pixels ON frames (time) WHERE has_pixels;
CREATE TABLE records (                -- the large columns of `frames`
    frame_id INTEGER PRIMARY KEY REFERENCES frames,
    header BLOB NOT NULL,             -- JSON, as in the journal or results.jsonl
    thumbnails BLOB                   -- MessagePack, as in the journal
) STRICT;
CREATE TABLE defects (                -- a detection, or a miss that a reviewer painted
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    frame_id INTEGER NOT NULL REFERENCES frames,
    wafer_id INTEGER NOT NULL REFERENCES wafers,
    number INTEGER NOT NULL,          -- its `id` within the result
    time REAL NOT NULL,
    x REAL NOT NULL,                  -- x to area_px are in frame pixels
    y REAL NOT NULL,
    box_x INTEGER NOT NULL,
    box_y INTEGER NOT NULL,
    box_width INTEGER NOT NULL,
    box_height INTEGER NOT NULL,
    area_px INTEGER NOT NULL,
    size_nm REAL,                     -- the longer side of the box
    score REAL,                       -- NULL if it was painted
    die_x INTEGER,                    -- the frame's die, beyond which x_um and y_um may lie
    die_y INTEGER,
    x_um REAL,
    y_um REAL,
    automatic_class TEXT NOT NULL,
    automatic_nuisance INTEGER NOT NULL,
    confidence REAL,
    -- These three follow the latest judgement that was not undone, or else the automatic class.
    class_name TEXT NOT NULL,
    is_nuisance INTEGER NOT NULL,
    judgement_id INTEGER,
    pattern_number INTEGER,
    is_current INTEGER NOT NULL       -- 0 if a later frame covers it, or it was painted and that was undone
) STRICT;
CREATE INDEX defects_by_frame ON defects (frame_id);
CREATE INDEX defects_by_wafer ON defects (wafer_id);
CREATE INDEX defects_by_time ON defects (time DESC, number, is_current);  -- these four are the gallery's orders
CREATE INDEX defects_by_score ON defects (score, is_current);
CREATE INDEX defects_by_size ON defects (size_nm, area_px, is_current);
CREATE INDEX defects_by_class ON defects (is_nuisance, class_name, score DESC, is_current);
CREATE INDEX judged_defects ON defects (frame_id) WHERE judgement_id IS NOT NULL;
"""

_JUDGEMENT_TABLES = f"""
CREATE TABLE classes (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    is_nuisance INTEGER NOT NULL,
    number INTEGER                    -- the KLARF's CLASSNUMBER, if a recipe states it
) STRICT;
INSERT INTO classes VALUES (0, '{NUISANCE_CLASS}', 1, NULL);
CREATE TABLE actions (                -- one key press. Rows are never deleted.
    id INTEGER PRIMARY KEY,
    reviewer TEXT NOT NULL,
    time REAL NOT NULL,
    kind TEXT NOT NULL,               -- classify, accept or paint
    undone_by TEXT,
    undone_at REAL
) STRICT;
CREATE TABLE judgements (
    id INTEGER PRIMARY KEY,
    action_id INTEGER NOT NULL REFERENCES actions,
    defect_id INTEGER NOT NULL REFERENCES defects,
    class_name TEXT NOT NULL,
    is_nuisance INTEGER NOT NULL,
    mask BLOB                         -- PNG of the defect's box, if the action painted it
) STRICT;
CREATE INDEX judgements_by_action ON judgements (action_id);
CREATE INDEX judgements_by_defect ON judgements (defect_id);
CREATE TABLE retained_frames (        -- the pixels that judgements rest on. Arrays are .npy files in Zstandard.
    frame_id INTEGER PRIMARY KEY REFERENCES frames,
    metadata TEXT NOT NULL,           -- JSON
    pixels BLOB NOT NULL,
    reference BLOB,
    mask BLOB
) STRICT;
CREATE TABLE updates (                -- a run of `simref update`, whose files are in updates/ID
    id INTEGER PRIMARY KEY,
    recipe_id INTEGER NOT NULL REFERENCES recipes,
    reviewer TEXT NOT NULL,
    started_at REAL NOT NULL,
    finished_at REAL,
    state TEXT NOT NULL               -- running, finished, failed or cancelled
) STRICT;
"""

_DERIVED_TABLES = """
CREATE TABLE class_counts (
    wafer_id INTEGER NOT NULL REFERENCES wafers,
    class_name TEXT NOT NULL,
    is_nuisance INTEGER NOT NULL,
    defect_count INTEGER NOT NULL,
    PRIMARY KEY (wafer_id, class_name, is_nuisance)
) STRICT, WITHOUT ROWID;
CREATE TABLE die_counts (
    wafer_id INTEGER NOT NULL REFERENCES wafers,
    die_x INTEGER NOT NULL,
    die_y INTEGER NOT NULL,
    inspected_count INTEGER NOT NULL,
    uninspected_count INTEGER NOT NULL,
    PRIMARY KEY (wafer_id, die_x, die_y)
) STRICT, WITHOUT ROWID;
CREATE TABLE patterns (
    wafer_id INTEGER NOT NULL REFERENCES wafers,
    number INTEGER NOT NULL,
    kind TEXT NOT NULL,
    defect_count INTEGER NOT NULL,
    description TEXT NOT NULL,
    PRIMARY KEY (wafer_id, number)
) STRICT, WITHOUT ROWID;
CREATE TABLE feature_probe (          -- the vector of a fixed image, which shows whether `features` are comparable
    vector BLOB NOT NULL
) STRICT;
CREATE TABLE features (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    defect_id INTEGER NOT NULL UNIQUE REFERENCES defects,
    vector BLOB NOT NULL              -- float16, for the order by similarity; empty if there are no pixels
) STRICT;
"""

# `row` is NEW or OLD, and `sign` adds its contribution or removes it.
_COUNT_FRAME = """
    UPDATE wafers SET
        inspected_count = inspected_count {sign} {row}.is_inspected,
        uninspected_count = uninspected_count {sign} {row}.frame_count * (NOT {row}.is_inspected),
        area_um2 = area_um2 {sign} {row}.area_um2,
        revision = revision + 1
    WHERE id = {row}.wafer_id AND {row}.is_current;
    UPDATE setups SET frame_count = frame_count {sign} 1 WHERE id = {row}.setup_id AND {row}.is_current;
    INSERT INTO die_counts
    SELECT {row}.wafer_id, {row}.die_x, {row}.die_y, {sign}{row}.is_inspected, {sign}(NOT {row}.is_inspected)
    WHERE {row}.is_current AND {row}.die_x IS NOT NULL
    ON CONFLICT DO UPDATE SET
        inspected_count = inspected_count + excluded.inspected_count,
        uninspected_count = uninspected_count + excluded.uninspected_count;
"""
_COUNT_DEFECT = """
    UPDATE wafers SET
        defect_count = defect_count {sign} (NOT {row}.is_nuisance),
        nuisance_count = nuisance_count {sign} {row}.is_nuisance,
        reviewed_count = reviewed_count {sign} ({row}.judgement_id IS NOT NULL),
        revision = revision + 1
    WHERE id = {row}.wafer_id AND {row}.is_current;
    INSERT INTO class_counts SELECT {row}.wafer_id, {row}.class_name, {row}.is_nuisance, {sign}1 WHERE {row}.is_current
    ON CONFLICT DO UPDATE SET defect_count = defect_count + excluded.defect_count;
"""


def _build_triggers(table: str, columns: str, statements: str) -> str:
    add, remove = statements.format(row="NEW", sign="+"), statements.format(row="OLD", sign="-")
    return f"""
CREATE TRIGGER {table}_inserted AFTER INSERT ON {table} BEGIN {add} END;
CREATE TRIGGER {table}_updated AFTER UPDATE OF {columns} ON {table} BEGIN {remove} {add} END;
"""


SCHEMA = f"""
BEGIN;
{_RESULT_TABLES}
{_JUDGEMENT_TABLES}
{_DERIVED_TABLES}
{_build_triggers("frames", "frame_count, is_current", _COUNT_FRAME)}
{_build_triggers("defects", "class_name, is_nuisance, judgement_id, is_current", _COUNT_DEFECT)}
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
