"""An editable install hides a package that pyproject.toml omits, so only a wheel's users would find it missing."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SETUPTOOLS = PYPROJECT["tool"]["setuptools"]


def normalise_name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def test_package_list_covers_every_package_in_the_tree():
    patterns = ["*.py", *SETUPTOOLS["package-data"]["*"]]
    packages = {
        ".".join([package, *path.parent.relative_to(ROOT / directory).parts])
        for package, directory in SETUPTOOLS["package-dir"].items()
        for pattern in patterns
        for path in (ROOT / directory).rglob(pattern)
    }
    assert sorted(SETUPTOOLS["packages"]) == sorted(packages)


def test_symbolic_links_match_the_package_directories():
    link_targets = {f"simref.{path.name}": path.resolve() for path in ROOT.glob("simref/*") if path.is_symlink()}
    expected = {package: (ROOT / directory).resolve() for package, directory in SETUPTOOLS["package-dir"].items()}
    del expected["simref"]
    assert link_targets == expected


def test_constraints_pin_every_tested_dependency_by_version_only():
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert [pin for pin in pins if not re.fullmatch(r"[\w.-]+==[\w.]+", pin)] == []

    extras = PYPROJECT["project"]["optional-dependencies"]
    requirements = [*PYPROJECT["project"]["dependencies"], *extras["calibrate"], *extras["cluster"], *extras["dev"]]
    assert set(map(normalise_name, requirements)) - set(map(normalise_name, pins)) == {"simref"}
