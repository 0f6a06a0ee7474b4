"""The recipes that the results name."""

import os
import sqlite3

import msgspec

from simref.recipe.manifest import Recipe
from simref.review.store.classes import store_recipe_classes
from simref.review.store.database import fetch_row


def store_recipe(connection: sqlite3.Connection, recipe: Recipe, name: str) -> None:
    """Record what only the recipe's directory tells. Results may name the same recipe differently."""
    connection.execute("INSERT OR IGNORE INTO recipes (name, sha256) VALUES (?, ?)", (name, recipe.sha256))
    tail_model = msgspec.json.encode(recipe.manifest.tails.fused).decode()
    connection.execute(
        "UPDATE recipes SET path = ?, false_alarm_rate = ?, tail_model = ? WHERE sha256 = ?",
        (os.fsencode(recipe.path), recipe.manifest.false_alarm_rate, tail_model, recipe.sha256),
    )
    store_recipe_classes(connection, recipe.manifest.classes)


def add_recipe_name(connection: sqlite3.Connection, name: str, sha256: str) -> int:
    """Return the id of a recipe that a result names."""
    connection.execute(
        "INSERT OR IGNORE INTO recipes (name, sha256, path, false_alarm_rate, tail_model)"
        " SELECT ?1, ?2, max(path), max(false_alarm_rate), max(tail_model) FROM recipes WHERE sha256 = ?2",
        (name, sha256),
    )
    return connection.execute("SELECT id FROM recipes WHERE name = ? AND sha256 = ?", (name, sha256)).fetchone()[0]


def list_recipes(connection: sqlite3.Connection) -> list[sqlite3.Row]:
    """Return the recipes that have results, newest first."""
    return connection.execute(
        "SELECT * FROM recipes WHERE id IN (SELECT recipe_id FROM setups) ORDER BY id DESC"
    ).fetchall()


def get_recipe(connection: sqlite3.Connection, recipe_id: int) -> sqlite3.Row:
    return fetch_row(connection, "recipe", "SELECT * FROM recipes WHERE id = ?", recipe_id)
