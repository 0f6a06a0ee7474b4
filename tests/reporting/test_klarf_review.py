import shutil

import numpy as np
import pytest
import tifffile
from classified_outcomes import make_classified_outcome
from klarf_factory import Row, format_flat_klarf, format_nested_klarf
from klarf_reader.klarf import Klarf

from simref.core.errors import SimrefError
from simref.core.result import Result
from simref.reporting.klarf_format.editing import find_defect_lists, read_class_lookup
from simref.reporting.klarf_format.files import read_document
from simref.reporting.klarf_options import KlarfOptions
from simref.reporting.klarf_review import KlarfReview, classify_candidate

CLEAN, BLURRED, ERROR = (Result(verdict=verdict) for verdict in ("clean", "uninspectable", "error"))
PLAIN, UNKNOWN, BRIDGE = (make_classified_outcome([name])[0] for name in (None, "unknown", "bridge"))
NUISANCE = make_classified_outcome([], ["grain"])[0]
WAFERS = {"W1": [Row(7, "images\\a.tif", (1, 2)), Row(8), Row(9, "images\\a.tif", (3,))], "W2": [Row(7)]}
RESULTS = [[CLEAN, BRIDGE], [], [CLEAN], [PLAIN]]


@pytest.fixture
def input_path(tmp_path):
    (tmp_path / "lot/images").mkdir(parents=True)
    tifffile.imwrite(tmp_path / "lot/images/a.tif", np.zeros((3, 32, 32), np.uint8), photometric="minisblack")
    (tmp_path / "lot/in.001").write_text(format_flat_klarf(WAFERS))
    return tmp_path / "lot/in.001"


def write_review(input_path, output_path, results=RESULTS, **options):
    review = KlarfReview(input_path, output_path, KlarfOptions(**options))
    summary = review.apply_results(results)
    review.write_klarf()
    return summary


def read_classes(path):
    document = read_document(path)
    lookup = read_class_lookup(document)
    numbers = [
        int(cells[table.find_column("CLASSNUMBER")])
        for table in find_defect_lists(document)
        for cells in table.iterate_cells()
    ]
    return [(number, lookup[number]) for number in numbers]


def locate_images(input_path):
    review = KlarfReview(input_path, None, KlarfOptions())
    return [review.images.locate_image(image) for candidate in review.candidates for image in candidate.images]


@pytest.mark.parametrize(
    ("results", "name", "is_defect"),
    [
        ([], "Not inspected", False),
        ([CLEAN, CLEAN], "Not visible", False),
        ([CLEAN, BLURRED], "Not inspected", False),
        ([NUISANCE, ERROR], "Not inspected", False),
        ([NUISANCE, CLEAN], "grain", False),
        ([ERROR, PLAIN], "Defect", True),
        ([UNKNOWN], "Defect", True),
        ([make_classified_outcome(["bridge"], ["grain"])[0]], "bridge", True),
        ([BRIDGE, make_classified_outcome(["bridge", "particle"])[0]], "particle", True),
    ],
)
def test_classify_candidate_dismisses_only_what_was_wholly_inspected(results, name, is_defect):
    candidate_class = classify_candidate(results)
    assert (candidate_class.name, candidate_class.is_defect) == (name, is_defect)


@pytest.mark.parametrize("version", [None, "1.2", "1.8"])
@pytest.mark.parametrize("format_klarf", [format_flat_klarf, format_nested_klarf])
def test_review_writes_each_class_and_can_replace_its_own_output(input_path, tmp_path, format_klarf, version):
    input_path.write_text(format_klarf(WAFERS))
    output_path = tmp_path / "out/reviewed.klarf"
    for _ in range(2):
        write_review(input_path, output_path, version=version)
    assert read_classes(output_path) == [(3, "bridge"), (255, "Not inspected"), (253, "Not visible"), (252, "Defect")]
    is_nested = version == "1.8" or (version is None and format_klarf is format_nested_klarf)
    assert output_path.read_text().startswith("Record FileRecord" if is_nested else "FileVersion 1 2;")
    assert [(location.page, location.error) for location in locate_images(output_path)] == [(0, ""), (1, ""), (2, "")]


def test_review_changes_only_classes_and_an_independent_reader_agrees(input_path):
    input_path.write_text(
        format_flat_klarf(WAFERS, separator="\n").replace("DiePitch", 'ResultsID "scan 5";\nDiePitch')
    )
    output_path = input_path.with_name("reviewed.klarf")
    write_review(input_path, output_path, class_numbers={"not visible": 1})
    klarf = Klarf.load_from_file(output_path, custom_columns_defect=["VENDORSCORE"])
    defects = [defect for wafer in klarf.wafers for defect in wafer.defects]
    assert [(defect.id, defect.class_number) for defect in defects] == [(7, 3), (8, 255), (9, 1), (7, 252)]
    assert {(defect.x_rel, defect.custom_attribute["vendorscore"]) for defect in defects} == {(100.25, "0.1250")}
    text = output_path.read_text()
    assert all(part in text for part in (' 1 "NV"', 'ResultsID "scan 5 000001-', 'VendorNote "a;b";'))
    assert "FileTimestamp 03-01-26" not in text and "ResultTimestamp 03-01-26 05:00:00" in text


def test_review_adds_a_missing_class_column_and_lookup(input_path):
    input_path.write_text(format_flat_klarf(WAFERS, lookup="").replace("CLASSNUMBER", "ROUGHBINNUMBER"))
    write_review(input_path, output_path := input_path.with_name("reviewed.klarf"))
    assert [number for number, _ in read_classes(output_path)] == [3, 255, 253, 252]
    assert "VENDORSCORE CLASSNUMBER IMAGECOUNT" in output_path.read_text()


def test_review_of_a_reviewed_file_keeps_one_checksum(input_path):
    first_path, second_path = input_path.with_name("first"), input_path.with_name("second")
    write_review(input_path, first_path)
    for _ in range(2):
        write_review(first_path, second_path)
    assert second_path.read_text().count("000001-") == 1
    assert read_classes(second_path) == read_classes(first_path)


def test_review_never_replaces_its_input_an_edited_output_or_another_image(input_path, tmp_path):
    output_path = tmp_path / "out/reviewed.klarf"
    write_review(input_path, output_path)
    with pytest.raises(SimrefError, match="would replace the input"):
        KlarfReview(output_path, output_path, KlarfOptions())
    output_path.write_text(output_path.read_text().replace(" 253 1 ", " 4 1 "))
    with pytest.raises(SimrefError, match=r"would replace .*reviewed\.klarf, which was edited"):
        KlarfReview(input_path, output_path, KlarfOptions())
    (tmp_path / "out/images/a.tif").write_bytes(b"another wafer's image")
    with pytest.raises(SimrefError, match=r"would replace .*a\.tif"):
        KlarfReview(input_path, tmp_path / "out/other.klarf", KlarfOptions())


def test_images_outside_the_directory_are_neither_read_nor_copied(input_path, tmp_path):
    outside_path = shutil.copy(input_path.parent / "images/a.tif", tmp_path / "outside.tif")
    (input_path.parent / "link.tif").symlink_to(outside_path)
    names = [
        "../outside.tif",
        "..\\outside.tif",
        str(outside_path),
        "link.tif",
        "D:\\images\\a.tif",
        "\\\\host\\share\\a.tif",
    ]
    input_path.write_text(format_flat_klarf({"W1": [Row(index, name, (1,)) for index, name in enumerate(names)]}))
    assert all("outside the KLARF's directory" in location.error for location in locate_images(input_path))
    write_review(input_path, tmp_path / "out/reviewed.klarf", [[ERROR]] * len(names))
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["reviewed.klarf"]


def test_page_numbers_count_thumbnails_and_a_bad_reference_is_an_error(input_path):
    with tifffile.TiffWriter(input_path.with_name("b.tif")) as tiff:
        for side in 256, 32, 256:
            tiff.write(np.zeros((side, side), np.uint8))
    rows = [Row(1, "b.tif", (3, 2, 0, 4)), Row(2, "absent.tif", (1,)), Row(3, "images", (1,))]
    input_path.write_text(format_flat_klarf({"W1": rows}))
    frame, *others = locate_images(input_path)
    assert (frame.page, frame.error) == (1, "")
    causes = "page 2 of", "page 0 of", "page 4 of", "No such file", "not a regular file"
    assert all(cause in location.error for cause, location in zip(causes, others, strict=True))
