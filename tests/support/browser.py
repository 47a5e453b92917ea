"""Headless Chromium for tests of HTML pages. Import the `browser` fixture with `open_page`."""

import shutil
from contextlib import contextmanager

import pytest

EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")
# Without these, Chromium makes network requests at every start.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def launch_chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    executable = next(filter(None, map(shutil.which, EXECUTABLE_NAMES)), None)
    if executable is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        instance = driver.chromium.launch(executable_path=executable, args=FLAGS)
        try:
            yield instance
        finally:
            instance.close()


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as instance:
        yield instance


@contextmanager
def open_page(browser, path, width=1200, height=800):
    """Yield the page at `path`. Fail if it requests a resource, logs an error or opens a dialog."""
    uri, errors = path.resolve().as_uri(), []
    page = browser.new_page(viewport={"width": width, "height": height}, offline=True)
    page.on("request", lambda request: request.url == uri or errors.append(request.url))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    try:
        page.goto(uri)
        yield page
    finally:
        page.close()
    assert not errors, errors


def get_texts(page, selector):
    """Return the text of each matching element, with whitespace collapsed."""
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def has_horizontal_overflow(page):
    return page.evaluate(
        "document.documentElement.scrollWidth > document.documentElement.clientWidth"
    )
