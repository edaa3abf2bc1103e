"""The chat page with several models, with one that is not in memory, and while one loads."""

import json
import urllib.request
from pathlib import Path

from browsing import CHAT, begin, panel, picture, press, press_in_list, say, shows
from playwright.sync_api import expect

DEMO = Path(__file__).parents[2] / "models/demo"


def status(url):
    return json.load(urllib.request.urlopen(f"{url}/status"))


def test_each_chat_keeps_its_model_and_opening_one_loads_nothing(page, start):
    url = start("demo", DEMO, "--model-name", "first", "--model-name", "second").url
    page.goto(url)
    choice = page.get_by_label("Model", exact=True)
    expect(choice).to_have_value("first")
    expect(say(page, "Say tiger.")).to_contain_text("first · interleaved")
    press_in_list(page, "New chat")
    choice.select_option("second")
    expect(page.locator("#toy")).to_be_hidden()
    expect(say(page, "Say glass.")).to_contain_text("second · interleaved")
    picture(page, "models")

    press_in_list(page, "Say tiger.")
    page.reload()
    expect(choice).to_have_value("first")
    with page.expect_response("**/status"):
        assert status(url)["model"] == "second"
    expect(say(page, "Say apple.")).to_contain_text("first · interleaved")


def test_a_model_that_fails_to_load_says_why_and_another_answers(page, start, tmp_path):
    page.goto(start("demo", tmp_path, "--model-name", "demo", "--model-name", "empty").url)
    page.get_by_label("Model", exact=True).select_option("empty")
    expect(say(page, "Say tiger.", "failed")).to_contain_text("empty cannot be loaded")
    page.get_by_label("Model", exact=True).select_option("demo")
    press(page, "Try again")
    shows(page, "tiger")


def test_a_model_that_never_thinks_has_no_thinking_controls(page, start, tmp_path):
    template = tmp_path / "plain.jinja"
    template.write_text("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}<|assistant|>")
    page.goto(start("--chat-template", template).url)
    expect(page.locator("#welcome")).to_have_text("Ask the model anything")
    expect(page.locator(":is(#mode, #think, #examples):visible")).to_have_count(0)


def test_an_unloaded_server_says_so_shows_its_version_and_answers_from_its_cache(page, start, tmp_path):
    url = start("--idle-unload", "0.2", "--cache-dir", tmp_path).url
    begin(page, url, "tiger")
    with panel(page, "server") as server:
        expect(server).to_contain_text("No model is in memory")
        expect(server.get_by_text(f"ruminate {status(url)['version']}")).to_be_visible()
    expect(say(page, "Say glass.").locator(".legend .cached")).not_to_have_text("0 cached")


def test_a_load_shows_its_progress_and_a_message_waits_for_it(page, url):
    progress = {"text": "quantising, 25% of 2.00 GB", "done_bytes": 500, "total_bytes": 2000}
    for route in ["**/status", CHAT]:
        page.route(
            route, lambda route: route.fulfill(status=503, json={"error": {"code": "loading", "progress": progress}})
        )
    page.goto(url)
    expect(page.locator("#loading")).to_contain_text(progress["text"])
    expect(page.get_by_role("progressbar")).to_have_js_property("value", 0.25)
    say(page, "Say tiger.", "writing")
    picture(page, "loading")
    page.unroute_all()
    shows(page, "tiger")
    expect(page.locator("#loading")).to_be_hidden()
