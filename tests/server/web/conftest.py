import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.processes import PATIENCE_S

expect.set_options(timeout=1000 * PATIENCE_S)


@pytest.fixture(scope="module")
def browser():
    """For one module only: Playwright keeps an event loop running in this thread."""
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])


@pytest.fixture
def tab(browser):
    """It fails the test on a script's error, a dialog, or a request to any other place."""
    page, troubles = browser.new_page(), []
    page.set_default_timeout(1000 * PATIENCE_S)
    page.on("pageerror", troubles.append)
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda line: "Security Policy" in line.text and troubles.append(line.text))
    own = ("file:", "data:", "http://127.0.0.1:")
    page.on("request", lambda asked: asked.url.startswith(own) or troubles.append(asked.url))
    yield page
    page.close()
    assert troubles == []
