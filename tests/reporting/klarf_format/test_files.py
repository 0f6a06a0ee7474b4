import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from klarf_factory import Row, format_flat_klarf, format_nested_klarf
from klarf_reader.klarf import Klarf

from simref.reporting.klarf_format import files
from simref.reporting.klarf_format.candidates import list_candidates
from simref.reporting.klarf_format.document import KlarfError
from simref.reporting.klarf_format.editing import find_defect_lists
from simref.reporting.klarf_format.files import format_document, parse_document, read_document, write_document
from simref.reporting.klarf_format.to_flat import convert_to_flat
from simref.reporting.klarf_format.to_nested import convert_to_nested

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)
WAFERS = {"W1": [Row(7, "a.tif", (1, 2)), Row(8), Row(9, "sub\\b c.tif", (1,))], "W2": [Row(7, "a.tif", (3,))]}
FLAT_TEXT, NESTED_TEXT = format_flat_klarf(WAFERS), format_nested_klarf(WAFERS)
SAMPLES = {"review12.klarf": 453, "simple12.klarf": 1, "simple18.klarf": 4, "wafer11.klarf": 16}

ROWS = st.builds(
    Row,
    defect_id=st.integers(0, 10**6),
    file_name=st.sampled_from(["a.tif", "b c.tif", "sub\\d.I01"]),
    pages=st.lists(st.integers(1, 999), max_size=4).map(tuple),
    x_nm=st.integers(0, 10**6),
    die_x=st.integers(-50, 50),
    vendor_score=st.sampled_from(["0", "1", "2", "-1.5e-003", '"a b;c"']),
)
WAFER_ROWS = st.dictionaries(
    st.text("W07 µ;{", min_size=1, max_size=3).filter(lambda name: name == name.strip()),
    st.lists(ROWS, max_size=4),
    min_size=1,
    max_size=3,
)
SEPARATORS = st.sampled_from([" ", "\n", "\n\t "])


def summarise_document(document):
    """Return each defect's wafer, ID, position and images, and its cell in the column that simref does not know."""
    scores = [
        cells[table.find_column("VENDORSCORE")].strip('"')
        for table in find_defect_lists(document)
        for cells in table.iterate_cells()
    ]
    return [
        (context["wafer"], defect_id, context.get("x_um"), context.get("die_x"), [image[:2] for image in images], score)
        for (defect_id, images, context), score in zip(list_candidates(document), scores, strict=True)
    ]


def summarise_rows(rows_by_wafer):
    return [
        (
            wafer,
            str(row.defect_id),
            *((row.x_nm / 1000, row.die_x) if row.pages else (None, None)),
            [(row.file_name, page) for page in row.pages],
            row.vendor_score.strip('"'),
        )
        for wafer, rows in rows_by_wafer.items()
        for row in rows
    ]


def split_tokens(text):
    return re.findall(r'"[^"]*"|[{};]|[^\s"{},;]+', text)


@SEEDED
@given(WAFER_ROWS, st.sampled_from(["counted", "zero", "absent", "nested"]), SEPARATORS)
def test_defects_survive_reading_writing_and_conversion(rows_by_wafer, layout, separator):
    if layout == "nested":
        text = format_nested_klarf(rows_by_wafer, separator=separator)
    else:
        text = format_flat_klarf(rows_by_wafer, image_layout=layout, separator=separator)
    document = parse_document(text)
    assert split_tokens(format_document(document)) == split_tokens(text)
    for convert_document in lambda document: document, convert_to_nested, convert_to_flat, convert_to_nested:
        document = parse_document(format_document(convert_document(document)))
        assert summarise_document(document) == summarise_rows(rows_by_wafer)


@settings(SEEDED, max_examples=300)
@given(st.sampled_from([FLAT_TEXT, NESTED_TEXT]), st.randoms(use_true_random=True), st.integers(0, 2**32))
def test_damaged_text_is_refused_or_can_be_converted_and_written(text, generator, seed):
    generator.seed(seed)
    start = generator.randrange(len(text))
    replacement = generator.choice(
        ["", ";", '"', "{", "}", ",", "\n", " 9", " -1 ", " 1e999 ", "9" * 5000, "²", " NA "]
    )
    try:
        document = parse_document(text[:start] + replacement + text[start + generator.choice([0, 1, 4, 30]) :])
        row_count = sum(len(table.rows) for table in find_defect_lists(document))
        assert len(list_candidates(document)) == row_count
        assert parse_document(format_document(document)) == document
        format_document(convert_to_flat(convert_to_nested(document)))
    except KlarfError as error:
        assert len(str(error)) < 300


@pytest.mark.parametrize("text", [FLAT_TEXT, NESTED_TEXT], ids=["flat", "nested"])
def test_every_truncation_is_refused(text):
    for length in range(text.index("EndOfFile") + len("EndOfFile")):
        with pytest.raises(KlarfError):
            parse_document(text[:length])


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (FLAT_TEXT, "FileVersion 1 2", "FileVersion 2 0", "line 1: FileVersion is '2 0'"),
        (FLAT_TEXT, " 0.1250 0 0", " 0 0", "line 31: the row of defect '8' does not fit the 14 columns"),
        (FLAT_TEXT, "Spec 14", "Spec 15", "declares '15' columns, but names 14"),
        (FLAT_TEXT, "a.tif;", "a.tif", "TiffFilename lacks its semicolon before DefectList"),
        (FLAT_TEXT, "\n8 ", ";\n8 ", "look for a stray semicolon"),
        (FLAT_TEXT, "EndOfFile;", f"EndOfFile;\n{FLAT_TEXT}", "text after EndOfFile"),
        (NESTED_TEXT, "Data 3", "Data 4", "DefectList declares 4 rows, but has 3"),
        (NESTED_TEXT, " N 0", " N", "does not fit the 8 columns of DefectList"),
        (NESTED_TEXT, "Images 2", "Images 3", "defect '7' declares 3 images"),
        (NESTED_TEXT, "Field SlotNumber", "Record A { " * 2000, "nested more than 16 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_file_is_refused_with_its_cause(text, old, new, message):
    with pytest.raises(KlarfError, match=message):
        list_candidates(parse_document(text.replace(old, new, 1)))


@pytest.mark.parametrize("text", [FLAT_TEXT, NESTED_TEXT], ids=["flat", "nested"])
def test_windows_file_gives_the_same_document_and_keeps_its_legacy_text(tmp_path, text):
    path = tmp_path / "lot.001"
    path.write_bytes(b"\xef\xbb\xbf\r\n" + text.replace("\n", " \r\n").encode() + b"\x1a")
    assert files.is_klarf(path) and read_document(path) == parse_document(text)

    path.write_text(text.replace('"L1"', '"Lµ"'), encoding="latin-1")
    assert list_candidates(read_document(path))[0].context["lot"] == "L\\xb5"
    write_document(path, read_document(path))
    assert b'"L\xb5"' in path.read_bytes()

    path.write_text(text, encoding="utf-16")
    assert files.is_klarf(path)
    with pytest.raises(KlarfError, match="UTF-16"):
        read_document(path)


def test_file_over_the_size_limit_is_refused_unparsed(tmp_path):
    with (tmp_path / "large.klarf").open("wb") as file:
        file.truncate((files.MAX_KLARF_MIB + 1) * 2**20)
    with pytest.raises(KlarfError, match=r"129\.0 MiB, over the limit of 128 MiB"):
        read_document(tmp_path / "large.klarf")
    (tmp_path / "large.klarf").write_text(FLAT_TEXT + ";" * files.MAX_ROW_COUNT)
    with pytest.raises(KlarfError, match="over the limit of 4,000,000"):
        read_document(tmp_path / "large.klarf")


def test_conversion_changes_units_and_an_independent_reader_agrees(tmp_path):
    nested_text = format_document(convert_to_nested(parse_document(FLAT_TEXT)))
    for expected in (
        "Field DiePitch 2 {1000000, 2000000}",
        "Field SampleSize 2 {300000000, 0}",
        "Field AreaPerTest 1 {4000000000000}",
        'Field RecipeID 3 {"scan", "03-01-2026", "05:00:00"}',
        "8 100250 250500 -3 4 200 100 20000 220 0 1 0.1250 0 N ;",
    ):
        assert expected in nested_text
    write_document(tmp_path / "flat.klarf", convert_to_flat(parse_document(nested_text)))
    klarf = Klarf.load_from_file(tmp_path / "flat.klarf")
    assert (klarf.sample_size, klarf.die_pitch.y, klarf.result_timestamp) == (300, 2000, "03-01-26 05:00:00")
    assert [(wafer.id, wafer.slot, len(wafer.defects)) for wafer in klarf.wafers] == [("W1", 1, 3), ("W2", 2, 1)]
    defect = klarf.wafers[1].defects[0]
    assert (defect.x_rel, defect.area, defect.point) == (100.25, 0.02, (-3399.75, 7250.5))


def test_header_records_that_change_between_wafers_apply_to_the_later_ones():
    document = parse_document(FLAT_TEXT.replace('WaferID "W2"', 'StepID "M2";\nWaferID "W2"'))
    for version in document, convert_to_flat(convert_to_nested(document)):
        assert [candidate.context["step"] for candidate in list_candidates(version)] == ["M1", "M1", "M1", "M2"]


def test_defects_that_give_only_image_counts_take_consecutive_pages():
    flat_text = (
        "FileVersion 1 1;TiffFileName a.tif;DefectRecordSpec 2 DEFECTID IMAGECOUNT;DefectList\n1 2\n2 0\n3 1;EndOfFile"
    )
    nested_text = re.sub(r'"[^"]*" "TIFF" 3', "1", NESTED_TEXT).replace('"a.tif" "TIFF" ', "")
    nested_text = nested_text.replace('"sub\\b c.tif" "TIFF" ', "").replace(
        "VendorNote 1 {", 'ImageFileName 2 {"a.tif",'
    )
    for text, expected_pages in (flat_text, [[1, 2], [], [3]]), (nested_text, [[1, 2], [], [3], [4]]):
        image_lists = [[image[:2] for image in candidate.images] for candidate in list_candidates(parse_document(text))]
        assert image_lists == [[("a.tif", page) for page in pages] for pages in expected_pages]


def test_defect_with_images_in_several_files_cannot_be_converted_to_version_1_2():
    document = parse_document(NESTED_TEXT.replace('"a.tif" "TIFF" 2', '"a2.jpg" "JPG" 2'))
    assert [image[:2] for image in list_candidates(document)[0].images] == [("a.tif", 1), ("a2.jpg", 1)]
    with pytest.raises(KlarfError, match="defect 7 has images in several files"):
        convert_to_flat(document)


@pytest.mark.parametrize(("name", "defect_count"), SAMPLES.items())
def test_sample_survives_reading_and_writing(shared_data, tmp_path, name, defect_count):
    path = shared_data / "klarf" / name
    document = read_document(path)
    write_document(tmp_path / name, document)
    original_text = path.read_text(encoding="utf-8-sig").replace("FileVersion 1 1", "FileVersion 1 2")
    assert split_tokens((tmp_path / name).read_text()) == split_tokens(original_text)

    write_document(tmp_path / name, convert_to_flat(convert_to_nested(document)))
    assert list_candidates(read_document(tmp_path / name)) == list_candidates(document)
    assert sum(len(wafer.defects) for wafer in Klarf.load_from_file(tmp_path / name).wafers) == defect_count


@pytest.mark.parametrize(
    ("value", "type_name"), [("-1999999999", "int32"), ("3000000000", "int64"), ("1e-003", "float"), ("NA", "string")]
)
def test_conversion_infers_the_type_of_an_unknown_column(value, type_name):
    text = format_flat_klarf({"W1": [Row(1, vendor_score="0"), Row(2, vendor_score=value)]})
    assert f"{type_name} VENDORSCORE" in format_document(convert_to_nested(parse_document(text)))


def test_image_lists_are_written_with_a_count_and_commas_and_read_in_other_tools_spellings():
    text = format_document(convert_to_nested(parse_document(FLAT_TEXT)))
    assert ' Images 2 { "a.tif" "TIFF" 1 "0", "a.tif" "TIFF" 2 "0" } ;' in text and " N ;" in text

    respelt = text.replace("Images 1 {", "Image 1 {").replace(" N ;", " 0 ;")
    assert summarise_document(parse_document(respelt)) == summarise_rows(WAFERS)
