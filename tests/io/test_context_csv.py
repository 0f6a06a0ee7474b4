import re

import pytest

from simref.core.errors import SimrefError
from simref.io.context_csv import read_context_table


@pytest.fixture
def read_contexts(tmp_path):
    def write_and_read_table(text, files=("frames/a.tif",), pages=(0,)):
        (tmp_path / "m.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        paths = [tmp_path / file for file in files]
        table = read_context_table(tmp_path / "m.csv", paths)
        return [table.get_context(path, page) for path in paths for page in pages]

    return write_and_read_table


@pytest.mark.parametrize(
    "text",
    [
        "file,wafer,die_x,x_um\nframes/a.tif,07,-2,1234.5\n",
        "\ufefffile,wafer,die_x,x_um\r\nframes\\a.tif,07,-2,1234.5\r\n,,,\r\n",
        "sep=;\nFile;Wafer;Die X;X (µm)\na.tif;07;-2;1.234,5",
        'Lot 7 sites,,,\n\n file , wafer , die_x , x_um ,\n a.tif , 07 , −2 , "1,234.50",\n',
        "x_um\tfilename\twafer\tdie_x\r1\u00a0234,5\ta.tif\t07\t-2,0\r",
        "file,wafer,die_x,x_um,note\na.tif,07,-2.0,1.2345E+03,\n",
    ],
)
def test_read_context_table_parses_spreadsheet_dialects_identically(read_contexts, text):
    assert read_contexts(text) == [{"wafer": "07", "die_x": -2, "x_um": 1234.5}]


def test_read_context_table_infers_decimal_mark_from_other_numbers(read_contexts):
    assert read_contexts("file;x_um;y_um\na.tif;1,234;0,5")[0]["x_um"] == 1.234
    assert read_contexts("file;x_um;y_um\na.tif;1,234;0.5")[0]["x_um"] == 1234
    assert read_contexts("file,x_um\na.tif,1.234")[0]["x_um"] == 1.234


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("file;x_um\na.tif;1.234", "line 2: x_um is '1.234', which may mean 1.234 or 1234"),
        ('file,x_um\na.tif,"1,234"', "may mean 1.234 or 1234"),
        ("file;x_um;y_um\na.tif;1,5;2.5", "line 2: y_um is '2.5'"),
        ("file,x_um\n\na.tif,12 nm", "line 3: x_um is '12 nm'"),
        ("file,x_um\na.tif,-", "line 2: x_um is '-'"),
        ("file,x_um\na.tif,e5", "line 2: x_um is 'e5'"),
        ("file,x_um\na.tif,12,5", "line 2 has more cells"),
        ("file,die_x\na.tif,1.5", "line 2: die_x is 1.5"),
        ("file,x (mm),x_um,X um\n", "two columns called x_um"),
        ("image,lot\na.tif,1", 'header with a "file" column'),
        ("file,lot\na.tif,1\nframes/a.tif,2", "line 3 contradicts"),
        ('file,lot\na.tif,"1\nb.tif,2\n', "unexpected end of data"),
        ("file,lot\na.tif,é".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_read_context_table_rejects_ambiguous_or_invalid_table_with_cause(read_contexts, text, expected_message):
    with pytest.raises(SimrefError, match=expected_message):
        read_contexts(text)


def test_read_context_table_requires_directory_for_duplicate_file_names(read_contexts):
    files = "run/w1/a.tif", "run/w2/a.tif"
    assert read_contexts("file,wafer\nw2/a.tif,2\nw1/a.tif,1", files) == [{"wafer": "1"}, {"wafer": "2"}]
    with pytest.raises(SimrefError, match="include its directory"):
        read_contexts("file,wafer\na.tif,1", files)


def test_context_applies_to_all_pages_unless_rows_specify_pages(read_contexts):
    assert read_contexts("file,lot\na.tif,A", pages=(0, 1)) == [{"lot": "A"}] * 2
    assert read_contexts("file,lot\na.tif,A\na.tif#2,C", pages=(0, 1, 2)) == [{"lot": "A"}, {}, {"lot": "C"}]


def test_read_context_table_gives_no_context_to_file_without_row(read_contexts):
    assert read_contexts("file,lot\nb.tif,A") == [{}]


@pytest.mark.parametrize(
    ("title", "key", "value"),
    [
        ("Wafer ID", "wafer", "7"),
        ("WaferID", "wafer", "7"),
        ("Lot No.", "lot", "7"),
        ("Centre X (µm)", "center_x_um", 7),
        ("Wafer Center Y [microns]", "center_y_um", 7),
        ("Anchor X", "anchor_x_px", 7),
        ("Anchor Y (pixels)", "anchor_y_px", 7),
        ("XINDEX", "die_x", 7),
        ("Wafer size (mm)", "wafer_diameter_mm", 7),
        ("Spot", "spot", "7"),
        ("Wafer type", "wafer_type", "7"),
        ("Pitch X (nm)", "pitch_x_nm", "7"),
        ("X", "x", "7"),
    ],
)
def test_read_context_table_reads_usual_spellings_and_passes_other_columns_through(read_contexts, title, key, value):
    assert read_contexts(f"file,{title}\na.tif,7") == [{key: value}]


@pytest.mark.parametrize(
    ("title", "key"),
    [
        ("Centre X (mm)", "center_x_um"),
        ("Centre X", "center_x_um"),
        ("Anchor X (µm)", "anchor_x_px"),
        ("Ancor Y", "anchor_y_px"),
        ("Waffer ID", "wafer"),
        ("X (nm)", "x_um"),
    ],
)
def test_read_context_table_refuses_a_near_miss_by_name(read_contexts, title, key):
    with pytest.raises(SimrefError, match=re.escape(f"column '{title}' is not a context key, but resembles {key};")):
        read_contexts(f"file,{title}\na.tif,7")


def test_read_context_table_prefers_the_key_itself_and_refuses_two_aliases(read_contexts):
    assert read_contexts("file,wafer,Wafer ID,x_um,X (mm)\na.tif,7,AB,1000,1") == [
        {"wafer": "7", "wafer_id": "AB", "x_um": 1000, "x_mm": "1"}
    ]
    with pytest.raises(SimrefError, match="'Wafer No' and 'Wafer ID' both mean wafer"):
        read_contexts("file,Wafer No,Wafer ID\na.tif,7,AB")


def test_read_context_table_lists_rows_that_match_no_file(tmp_path):
    (tmp_path / "m.csv").write_text("file,wafer\nw1/a.tif,1\nw2/b.tif,2\nw2/b.tif#1,3\n")
    table = read_context_table(tmp_path / "m.csv", [tmp_path / "w1/a.tif"])
    assert table.unmatched_files == [tmp_path / "w2/b.tif"]
    assert table.get_context(tmp_path / "w2/b.tif", 1) == {"wafer": "3"}
