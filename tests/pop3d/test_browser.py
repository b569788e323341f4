"""The viewer and the exported page, in Chromium."""

import io
import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import viser
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from data_pipeline.errors import InputError
from pop3d_jax import pop3d
from pop3d_jax.viewer.server import serving
from tests import tiny

FLAGS = ["--disable-quic", "--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture
def page():
    """It must ask for nothing beyond this machine."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Install Chromium.")
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page, asked = browser.new_page(viewport={"width": 1000, "height": 700}), []
        page.set_default_timeout(90_000)
        page.on("request", lambda request: asked.append(request.url))
        yield page
        assert all(re.match(r"http://127\.0\.0\.1|file:|data:|blob:", url) for url in asked)


def becomes_red(page, wanted):
    """Whether the 3D view shows the first query's colour."""
    for _ in range(60):
        view = page.screenshot(clip={"x": 150, "y": 150, "width": 400, "height": 500})
        r, g, b = np.asarray(Image.open(io.BytesIO(view)).convert("RGB"), int).T
        if (np.sum((r > g + 70) & (r > b + 70)) > 300) == wanted:
            return True
        page.wait_for_timeout(500)
    return False


@pytest.mark.slow
def test_typing_sliding_and_stepping(page, teacher_folder, street_folder):
    command = [sys.executable, "-m", "pop3d_jax.cli", "view", "teacher:cpu", "--port", "0"]
    command += ["--data", street_folder, *tiny.flags(teacher_folder)]
    frames = pop3d.open_dataset(street_folder).frames
    # A job in the background would inherit that SIGINT is ignored.
    command = ["env", "--default-signal=INT", *command]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            opening = next(line for line in process.stderr if line.startswith("Open http://127."))
            page.goto(opening.split()[1])
            status = page.get_by_role("status").filter(has_text=re.compile(r"\w"))
            expect(status).to_contain_text(re.compile(f"{frames[0].id}.*voxels.*sidewalk"))

            query, threshold = (
                page.locator("input:visible").nth(0),
                page.locator("input:visible").nth(1),
            )
            query.fill("<i>Car")
            threshold.fill("0")
            expect(status).to_contain_text(re.compile(r"(\d+) of \1 voxels match.*<i>Car"))
            assert becomes_red(page, True)
            threshold.fill("1")
            expect(status).to_contain_text(re.compile(f"{frames[0].scene}0 of .* match"))
            assert becomes_red(page, False)

            query.fill("car " * 20)
            expect(status).to_contain_text("Shorten the query")
            query.fill("")
            page.get_by_role("button", name="Next").click()
            expect(status).to_contain_text(re.compile(f"{frames[1].id}.*voxels"))
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0


@pytest.mark.slow
def test_the_exported_page_stands_alone(page, teacher_folder, frame, tmp_path):
    prediction = pop3d.load("teacher:cpu", tiny.overrides(teacher_folder)).predict(frame)
    prediction.save_picture(tmp_path / "page.html", classes=["<i>car"])
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.get_by_text("■ <i>car")).to_be_visible()
    assert becomes_red(page, True)


def test_only_local_pages_reach_the_server():
    with serving() as server:
        assert server.get_host() == "127.0.0.1"
        address = f"ws://127.0.0.1:{server.get_port()}"
        options = {"subprotocols": [f"viser-v{viser.__version__}"], "proxy": None, "max_size": None}
        with connect(address, origin="http://localhost:9000", **options) as own:
            assert own.recv(10)
        for origin in ("https://site.invalid", "http://localhost.invalid", "null"):
            with pytest.raises(InvalidStatus, match="403"):
                connect(address, origin=origin, **options)


def test_an_address_that_cannot_be_used_is_refused(monkeypatch):
    def refuse(_):
        raise OSError(99, "Cannot assign requested address")

    monkeypatch.setattr("socket.create_server", refuse)
    with pytest.raises(InputError, match="Cannot listen"), serving():
        pass
