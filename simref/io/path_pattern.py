"""Reads context from a file's path, with a pattern such as `{lot}/{wafer}/{die_x}_{die_y}.tif`."""

import os
import re
from pathlib import Path
from typing import Any

from simref.core.context_keys import check_context_keys, find_aliases
from simref.core.errors import SimrefError
from simref.core.wafer_context import NUMBER_KEYS, convert_context_value

_TOKEN_REGEX = re.compile(r"(\{[^{}]*\}|\*+)")
_NUMBER_REGEX = r"[-+]?[0-9]+(?:\.[0-9]+)?"


class PathPattern:
    """Matches the end of a path, in any letter case. `*` is any text in a name, and `**` any number of directories."""

    def __init__(self, text: str) -> None:
        self.text = text
        components = [name for name in text.replace("\\", "/").split("/") if name not in ("", ".")]
        self._components = [list(filter(None, _TOKEN_REGEX.split(component))) for component in components]
        names = tuple(dict.fromkeys(name.strip() for name in re.findall(r"\{([^{}]*)\}", text)))
        try:
            self._validate_syntax(names)
        except SimrefError as error:
            raise SimrefError(f"path pattern {text!r}: {error}") from error
        keys_by_alias = find_aliases(names)
        self._keys_by_name = {name: keys_by_alias.get(name, name) for name in names}
        self.keys = list(self._keys_by_name.values())
        self._lazy_regex, self._greedy_regex = self._compile_regex(is_greedy=False), self._compile_regex(is_greedy=True)

    def _validate_syntax(self, names: tuple[str, ...]) -> None:
        if not names:
            raise SimrefError("it has no field; write one such as {lot}/{wafer}/{die_x}_{die_y}.tif")
        if re.search("[{}]", _TOKEN_REGEX.sub("", self.text)):
            raise SimrefError("its braces are unbalanced")
        for name in names:
            if not re.fullmatch(r"[\w ]+", name):
                raise SimrefError(f"{{{name}}} is not a context key in braces; use * for text to ignore")
        if "}{" in self.text:
            raise SimrefError("two fields are adjacent; put the text that separates them between them")
        check_context_keys(names)

    def _compile_regex(self, is_greedy: bool) -> re.Pattern[str]:
        regex, matched_indices = "", set()
        for tokens in self._components:
            if tokens == ["**"]:
                regex += "(?:/[^/]+)*?"
                continue
            regex += "/"
            # Beside a wildcard, a field takes the shortest text, so only other components can be ambiguous.
            text_regex = "[^/]+" if is_greedy and not any(token[0] == "*" for token in tokens) else "[^/]+?"
            for token in tokens:
                if token[0] == "{":
                    key = self._keys_by_name[token[1:-1].strip()]
                    index = self.keys.index(key)
                    value_regex = _NUMBER_REGEX if key in NUMBER_KEYS else text_regex
                    regex += f"(?P=field{index})" if index in matched_indices else f"(?P<field{index}>{value_regex})"
                    matched_indices.add(index)
                else:
                    regex += "[^/]*?" if token[0] == "*" else re.escape(token)
        return re.compile(regex + r"\Z", re.IGNORECASE)

    def parse_path(self, path: Path) -> dict[str, Any]:
        """Return the context in `path`. Raises SimrefError if it does not match, or matches in two ways."""
        absolute_path = Path(os.path.normpath(path.absolute()))
        text = os.fsencode(absolute_path.as_posix()).decode(errors="backslashreplace")
        lazy_match, greedy_match = self._lazy_regex.search(text), self._greedy_regex.search(text)
        if not (lazy_match and greedy_match):
            raise SimrefError(f"it does not match the path pattern {self.text!r}")
        context = {}
        for key, value, other_value in zip(self.keys, lazy_match.groups(), greedy_match.groups(), strict=True):
            if value != other_value:
                raise SimrefError(f"by the path pattern {self.text!r}, its {key} may be {value!r} or {other_value!r}")
            context[key] = convert_context_value(key, float(value) if key in NUMBER_KEYS else value)
        return context
