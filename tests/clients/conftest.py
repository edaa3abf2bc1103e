"""Starts the release binary for the real client libraries, and the browsers. Everything stays on loopback."""

import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from browsing import WATCH_REQUESTS
from playwright.sync_api import sync_playwright

BINARY = os.environ.get("RUMINATE_BINARY", Path(__file__).parents[2] / "target/release/ruminate")
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
SCREENS = {"desktop": {"width": 1200, "height": 700}, "phone": {"width": 375, "height": 700}}


@contextmanager
def servers():
    """Gives a function that starts a server with some flags. The process has its address as `url`."""
    processes = []

    def start(*flags, port="0"):
        process = subprocess.Popen([BINARY, "serve", "--port", port, *flags], stderr=subprocess.PIPE, text=True)
        processes.append(process)
        process.url = next(line.split()[-1] for line in process.stderr if "listening on" in line)
        assert process.url.startswith("http://127.0.0.1:")
        threading.Thread(target=process.stderr.read, daemon=True).start()
        return process

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def start():
    with servers() as start:
        yield start


@pytest.fixture
def url(start):
    return start().url


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    """A browser that can resolve no name to anything but loopback."""
    with sync_playwright() as playwright:
        if request.param == "chromium":
            yield playwright.chromium.launch(
                executable_path=shutil.which("chromium") or shutil.which("google-chrome"),
                args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
            )
        else:
            yield playwright.firefox.launch(
                channel="moz-firefox",
                executable_path=os.environ.get("RUMINATE_FIREFOX") or shutil.which("firefox"),
                firefox_user_prefs={"network.dns.forceResolve": "127.0.0.1", "network.proxy.type": 0},
            )


@pytest.fixture(params=SCREENS)
def page(browser, request):
    context = browser.new_context(viewport=SCREENS[request.param])
    context.add_init_script(WATCH_REQUESTS)
    errors = []
    context.on("weberror", lambda event: errors.append(event.error))
    context.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
    yield context.new_page()
    context.close()
    assert not errors
