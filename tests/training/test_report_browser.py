"""report.html in Chromium, which must be on the PATH."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from support import make_coda_config, make_image

import ocd

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
]
HTML_FILE_NAME = "<img src=x onerror=\"document.title='ran'\"><b>" + 30 * "long"
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def test_report_fits_viewport_and_escapes_names(tiny_base, tiny_dinov2, tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    for index in range(4):
        make_image(index).save(photos / f"{HTML_FILE_NAME}{index}.jpg")
    config = make_coda_config(tiny_base, tiny_dinov2, photos)
    config.update(steps=2, eval_sheets=1, remat=False, data={"name": "folder", "held_out": 0.6})
    ocd.train(config, run := tmp_path / "<i>run")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        for width in (1280, 360):
            page = browser.new_page(viewport={"width": width, "height": 800})
            schemes = []
            page.on("request", lambda request, schemes=schemes: schemes.append(request.url[:5]))
            page.goto((run / "report.html").as_uri())
            page.click("summary")
            assert page.title() == "<i>run · ocd" and HTML_FILE_NAME in page.inner_text("body")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert min(page.evaluate("[...document.images].map(i => i.naturalWidth)")) > 0
            assert [scheme for scheme in schemes if scheme != "data:"] == ["file:"]
