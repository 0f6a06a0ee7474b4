"""The filters that URLs carry, and their translation to SQL."""

from typing import Annotated, Any

import msgspec

from simref.review.store.database import JSON_LIST, encode_list

RowId = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class Conditions:
    """A conjunction of SQL conditions. Values are always parameters."""

    def __init__(self) -> None:
        self._terms: list[str] = []
        self.parameters: list[Any] = []

    def add(self, term: str, *parameters: Any) -> None:
        self._terms.append(term)
        self.parameters += parameters

    def add_equalities(self, **values: Any) -> None:
        """Add a condition for each column whose value is not None."""
        for column, value in values.items():
            if value is not None:
                self.add(f"{column} = ?", value)

    def __str__(self) -> str:
        return " AND ".join(self._terms) or "1"


class WaferFilter(msgspec.Struct, frozen=True):
    wafer: tuple[RowId, ...] = ()
    lot: str | None = None
    step: str | None = None
    search: str | None = None  # part of a lot, wafer or step name

    def build_conditions(self, wafer_id_column: str) -> Conditions:
        names, conditions = Conditions(), Conditions()
        names.add_equalities(lot=self.lot, step=self.step)
        for word in (self.search or "").split()[:10]:
            names.add("instr(lower(lot || ' ' || name || ' ' || step), lower(?))", word)
        if names.parameters:
            conditions.add(f"{wafer_id_column} IN (SELECT id FROM wafers WHERE {names})", *names.parameters)
        if self.wafer:
            conditions.add(f"{wafer_id_column} IN {JSON_LIST}", encode_list(self.wafer))
        return conditions
