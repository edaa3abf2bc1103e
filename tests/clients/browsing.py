"""Drives the chat page in headless Chromium. SCREENSHOTS names a folder to keep pictures in."""

import json
import os
from pathlib import Path

from playwright.sync_api import expect

PICK = "Pick a secret number."
RECALL = "What was the secret?"
RELEASED = json.loads((Path(__file__).parents[1] / "released/924bc99/page-storage.json").read_text())
CHAT = "**/chat/completions"

expect.set_options(timeout=60_000)


def picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def say(page, text, state="done"):
    before = page.locator(".turn").count()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    turn = page.locator(".turn").nth(before)
    expect(turn).to_have_attribute("data-state", state)
    return turn


def steer(page, **fields):
    """Adds these fields to the page's requests, to have the real server write a certain reply."""
    page.route(
        CHAT,
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )


def another_tab(page, url=None):
    other = page.context.new_page()
    other.goto(url or page.url)
    return other


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def begin(page, url, *words):
    page.goto(url)
    for word in words:
        say(page, f"Say {word}.")


def stored(page):
    return page.evaluate("JSON.stringify([{...localStorage}, {...sessionStorage}])")


def install(page, url, storage):
    page.goto(url)
    page.evaluate("storage => Object.assign(localStorage, storage)", storage)
    page.reload()
