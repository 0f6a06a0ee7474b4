import pytest

from simref.classification.labels import match_point, read_class_labels
from simref.core.errors import SimrefError
from simref.core.result import Defect
from simref.recipe.defect_classes import DefectClass


def read_text(tmp_path, text, known_names=()):
    (tmp_path / "classes.csv").write_text(text, encoding="utf-8")
    return read_class_labels(tmp_path / "classes.csv", known_names)


@pytest.mark.parametrize(
    "text",
    [
        "file,x,y,class\nin/a.tif#2,10.5,20,Bridge\nb.png,1,2,bridge\nb.png,5,6,Unknown\n",
        "\ufeffShift 2\r\nClass;File;X;Y\r\n Bridge ;in\\a.tif#2;10,5;20\r\n;;;\r\nBRIDGE;b.png;1;2\r\n",
    ],
)
def test_read_class_labels_gives_the_same_points_in_each_dialect(tmp_path, text):
    points = [point[:5] for point in read_text(tmp_path, text).points]
    assert points == [(tmp_path / "in/a.tif", 2, 10.5, 20, "Bridge"), (tmp_path / "b.png", 0, 1, 2, "Bridge")]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("file,x,class\na.png,1,open", "has no column y"),
        ("file,x,y,class\na.png,1,2,", "line 2: class is empty"),
        ("file,x,y,class\na.png,1 px,2,open", "line 2: x is '1 px'"),
        ("file,x,y,class\na.png,1,2," + "o" * 65, "at most 64"),
        ("file,x,y,class,number\na.png,1,2,open,0", "number is 0"),
        ("file,x,y,class,nuisance\na.png,1,2,open,perhaps", "write yes or no"),
        ("file,x,y,class,nuisance\na.png,1,2,open,yes\na.png,3,4,open,no", "line 3: nuisance .* contradicts"),
    ],
)
def test_read_class_labels_names_the_invalid_cell(tmp_path, text, expected_message):
    with pytest.raises(SimrefError, match=expected_message):
        read_text(tmp_path, text)


def test_merge_classes_keeps_old_settings_and_assigns_free_numbers(tmp_path):
    old_classes = (DefectClass("open", 1), DefectClass("grain", 3, nuisance=True), DefectClass("pit", 8))
    rows = "a,1,1,OPEN,,\na,1,1,nuisance,,\na,1,1,flake,,\na,1,1,pit,4,yes\n"
    labels = read_text(tmp_path, "file,x,y,class,number,nuisance\n" + rows, ["open", "grain", "pit"])

    expected = (DefectClass("pit", 4, True), DefectClass("nuisance", 2, True), DefectClass("flake", 5))
    assert labels.merge_classes(old_classes) == (*old_classes[:2], *expected)
    with pytest.raises(SimrefError, match="2 classes have the number 4"):
        labels.merge_classes([DefectClass("other", 4)])


def test_match_point_prefers_the_nearest_and_then_the_smallest_box():
    large, small = Defect(0, 0, (10, 10, 50, 50), 9, 2.0), Defect(0, 0, (20, 20, 4, 4), 9, 2.0)
    matches = [match_point([large, small], *point) for point in ((21, 21), (26, 21), (3, 30), (1, 30))]
    assert matches == [small, large, large, None]
