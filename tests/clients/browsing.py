"""Drives the chat page in a headless browser. SCREENSHOTS names a folder to keep pictures in."""

import base64
import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

PICK = "Pick a secret number."
RECALL = "What was the secret?"
RELEASED = json.loads((Path(__file__).parents[1] / "released/924bc99/page-storage.json").read_text())
CHAT = "**/chat/completions"
# Firefox does not show Playwright a request's body, so the page's `fetch` reports and changes it.
WATCH_REQUESTS = """{
  const send = window.fetch;
  window.sent = [];
  window.fetch = (path, options) => {
    if (!String(path).endsWith("chat/completions")) return send(path, options);
    const body = {...JSON.parse(options.body), ...window.steering};
    const isPrefill = "prompt_cache_options" in body;
    if (isPrefill) window.prefillSignal = options.signal;
    else window.sent.push(body);
    const headers = {...options.headers, "x-is-prefill": String(isPrefill)};
    return send(path, {...options, headers, body: JSON.stringify(body)});
  };
}"""

# Firefox empties the data of an event that a script makes, so the data is set afterwards.
HAND_OVER = """(target, [type, name, mediaType, base64]) => {
  const data = new DataTransfer();
  const bytes = Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0));
  data.items.add(new File([bytes], name, {type: mediaType}));
  const event = new Event(type, {bubbles: true, cancelable: true});
  target.dispatchEvent(Object.assign(event, {clipboardData: data, dataTransfer: data}));
}"""
expect.set_options(timeout=60_000)


def picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        browser = page.context.browser.browser_type.name
        # Hiding the caret takes a style that the page's policy forbids.
        page.screenshot(path=Path(folder, f"{name}-{browser}-{page.viewport_size['width']}.png"), caret="initial")


def wait_for(page, is_done):
    deadline = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < deadline
        page.wait_for_timeout(20)


def message_box(page):
    return page.get_by_label("Message", exact=True)


def hand_over(page, way, name, media_type, data):
    """Pastes or drops a file."""
    message_box(page).evaluate(HAND_OVER, [way, name, media_type, base64.b64encode(data).decode()])


def say(page, text, state="done"):
    before = page.locator(".turn").count()
    message_box(page).fill(text)
    page.keyboard.press("Enter")
    turn = page.locator(".turn").nth(before)
    expect(turn).to_have_attribute("data-state", state)
    return turn


def steer(page, **fields):
    """Adds these fields to the page's requests, to have the real server write a certain reply."""
    page.evaluate("fields => { window.steering = fields; }", fields)


def last_request(page):
    return page.evaluate("window.sent.at(-1)")


def reply_with(page, text):
    """Has the server write this answer. Returns it on the page."""
    steer(page, guided_choice=[text], enable_thinking=False)
    return say(page, "Go on.").locator(".answer")


def hold(page, text):
    """Sends a message, and returns its request, which waits until it is told to continue."""
    held = []
    page.route(CHAT, lambda route: held.append(route), times=1)
    say(page, text, "writing")
    wait_for(page, lambda: held)
    return held[0]


def shows(page, *words):
    expect(page.locator(".question")).to_have_text([f"Say {word}." for word in words])
    expect(page.locator(".answer")).to_have_text([f"You said {word}." for word in words])


def another_tab(page, url=None):
    other = page.context.new_page()
    other.goto(url or page.url)
    return other


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


@contextmanager
def panel(page, name):
    """A side panel, which a phone shows only in the chat's place."""
    button = page.locator(f"#show-{name}")
    if button.is_visible():
        button.click()
    yield page.locator(f"#{name}")
    if button.get_attribute("aria-expanded") == "true":
        button.click()


def press_in_list(page, name):
    with panel(page, "chats") as chats:
        press(chats, name)


def set_key(page, key):
    with panel(page, "server"):
        page.get_by_label("API key").fill(key)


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
