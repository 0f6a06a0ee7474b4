"""Writes the summary and the report of `evaluate` and `compare`, without replacing a user's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from simref.reporting.html import write_page
from simref.reporting.output_files import REPORT_FILE_NAME, REPORT_SIGNATURES, check_replaceable


@dataclass(frozen=True, slots=True)
class OutputFiles:
    """NAME.json, and the report.html of the template NAME.html. Both are recognised by their content."""

    name: str
    summary_keys: frozenset[str]  # keys that the summary has had in every release

    def get_summary_path(self, directory: Path) -> Path:
        return directory / f"{self.name}.json"

    def check_directory(self, directory: Path) -> None:
        """Raise SimrefError if `write_files` would replace a file that this command did not write."""
        check_replaceable(self.get_summary_path(directory), self._is_summary, "--out")
        check_replaceable(directory / REPORT_FILE_NAME, self._is_report, "--out")

    def write_files(self, directory: Path, summary: object, **report_values: Any) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        write_page(directory / REPORT_FILE_NAME, f"{self.name}.html", **report_values)
        self.get_summary_path(directory).write_bytes(_encode_summary(summary))

    def _is_summary(self, path: Path) -> bool:
        try:
            return self.summary_keys <= msgspec.json.decode(path.read_bytes(), type=dict).keys()
        except msgspec.MsgspecError, UnicodeDecodeError:
            return False

    def _is_report(self, path: Path) -> bool:
        with path.open("rb") as file:
            head = file.read(1024)
        return REPORT_SIGNATURES[0] in head and f"<title>{self.name.title()} of ".encode() in head


def _encode_summary(summary: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(summary)) + b"\n"


EVALUATION_FILES = OutputFiles("evaluation", frozenset({"recipe", "counts", "figures", "frames"}))
COMPARISON_FILES = OutputFiles("comparison", frozenset({"may_replace", "old", "new", "counts"}))
