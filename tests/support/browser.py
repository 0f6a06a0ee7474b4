"""Starts the system's Chromium under Playwright."""

import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM_PATH = shutil.which("chromium")
LAPTOP_VIEWPORT = {"width": 1366, "height": 768}
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def launch_browser():
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=FLAGS)) as browser,
    ):
        yield browser
