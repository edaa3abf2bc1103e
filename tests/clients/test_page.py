"""The chat page in a browser, on the demo model."""

import json
import urllib.request

import pytest
from browsing import PICK, RECALL, panel, picture, press_in_list, say, set_key, steer, wait_for
from playwright.sync_api import expect

HOSTILE = """# Title

<script>window.pwned = 1</script>

Inline <img src="/pixel" onerror="window.pwned = 1"> and ![a chart](/pixel) and [a link](javascript:window.pwned=1).

| a | b |
|---|---|
| **1** | `<2>` |

```html
<b onmouseover="window.pwned = 1">a line of code that is far too long to fit the width of a phone's screen</b>
```"""


def post(url, body):
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode())
    return json.load(urllib.request.urlopen(request))


def shares(turn):
    """Cached, computed and generated tokens, which the bar and its legend must agree on."""
    counts = []
    for name in ["cached", "computed", "generated"]:
        count = int(turn.locator(f".legend .{name}").inner_text().split()[0])
        drawn = turn.locator(f".bar .{name}").evaluate_all("parts => parts.map(part => +part.style.flexGrow)")
        assert sum(drawn) == count
        counts.append(count)
    return counts


@pytest.mark.parametrize("mode", ["preserved", "interleaved"])
def test_the_secret_number_and_its_bars(page, start, mode):
    page.goto(start("--no-prewarm").url)
    page.get_by_label(mode).check()
    picked = say(page, PICK)
    recalled = say(page, RECALL)
    secret = picked.locator(".reasoning p").inner_text().replace("The secret is", "It was")
    expect(recalled.locator(".answer")).to_have_text(secret if mode == "preserved" else "I do not remember.")
    expect(page.locator(".reasoning.masked")).to_have_count(0 if mode == "preserved" else 2)
    expect(page.get_by_text("Cache miss (reasoning cleared)")).to_have_count(0 if mode == "preserved" else 1)

    # The same conversation through the API, on a server of its own.
    other = start("--no-prewarm").url
    messages = []
    for text, turn in [(PICK, picked), (RECALL, recalled)]:
        messages.append({"role": "user", "content": text})
        reply = post(other, {"messages": messages, "clear_thinking": mode == "interleaved"})
        messages.append(reply["choices"][0]["message"])
        usage = reply["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        assert shares(turn) == [cached, usage["prompt_tokens"] - cached, usage["completion_tokens"]]
    expect(page.locator("#memory .legend .cached")).not_to_have_text("0 kept")
    picture(page, mode)


def test_a_reload_keeps_the_chat_and_its_mode(page, url):
    page.goto(url)
    picture(page, "welcome")
    page.get_by_label("Preserved").check()
    bar = shares(say(page, PICK))
    page.reload()
    assert shares(page.locator(".turn")) == bar
    expect(say(page, RECALL).locator(".answer")).to_contain_text("It was")

    press_in_list(page, "New chat")
    say(page, "Say tiger.")
    press_in_list(page, PICK)
    expect(page.locator(".turn")).to_have_count(2)
    page.on("dialog", lambda dialog: dialog.accept())
    press_in_list(page, f"Delete {PICK}")
    page.reload()
    expect(page.locator("#chat-list .title")).to_have_text(["Say tiger."])


def test_edit_and_regenerate(page, url):
    page.goto(url)
    say(page, PICK)
    say(page, RECALL)
    page.get_by_label("Preserved").check()
    page.get_by_role("button", name="Regenerate").click()
    expect(page.locator(".answer").last).to_contain_text("It was")

    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").fill("Say tiger.")
    page.keyboard.press("Enter")
    expect(page.locator(".answer")).to_have_text(["You said tiger."])


def test_stop_ends_the_reply_on_the_server_and_others_see_no_text(page, browser, url):
    page.goto(url)
    steer(page, ignore_eos=True)
    turn = say(page, "Say tiger.", "writing")
    expect(turn.locator(".answer")).to_contain_text("tiger")
    onlooker = browser.new_page()
    onlooker.goto(url)
    expect(onlooker.locator("#requests")).to_contain_text("generating")
    assert "tiger" not in onlooker.content() + urllib.request.urlopen(f"{url}/status").read().decode()
    onlooker.close()

    page.get_by_role("button", name="Stop").click()
    expect(turn).to_contain_text("Stopped.")
    expect(page.locator("#requests")).to_have_text("None.")
    assert 'requests_total{outcome="cancelled"} 1' in urllib.request.urlopen(f"{url}/metrics").read().decode()

    say(page, "Say tiger.", "writing")
    page.reload()
    expect(page.locator(".turn[data-state=stopped]")).to_have_count(2)


def test_a_restart_of_the_server(page, start, tmp_path):
    server = start("--cache-dir", tmp_path)
    page.goto(server.url)
    page.get_by_label("Preserved").check()
    say(page, PICK)
    server.terminate()
    server.wait()
    turn = say(page, RECALL, "failed")
    expect(turn.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator("#connection")).to_be_visible()
    picture(page, "unreachable")

    start("--cache-dir", tmp_path, port=server.url.rsplit(":", 1)[1])
    expect(page.locator("#connection")).to_be_hidden()
    page.get_by_role("button", name="Try again").click()
    expect(turn).to_have_attribute("data-state", "done")
    expect(turn.locator(".answer")).to_contain_text("It was")
    assert shares(turn)[0] > 0
    expect(page.locator("#disk")).to_contain_text("GB free")


def test_a_wrong_key(page, start):
    page.goto(start("--api-key", "sesame").url)
    expect(page.locator("#connection")).to_contain_text("needs an API key")
    expect(page.locator("#connection")).to_be_in_viewport()
    set_key(page, "sésame’s")
    turn = say(page, "Say tiger.", "failed")
    expect(turn).to_contain_text("The API key is wrong.")
    set_key(page, "sesame")
    page.reload()
    page.get_by_role("button", name="Try again").click()
    expect(turn.locator(".answer")).to_have_text("You said tiger.")


def test_a_hostile_reply_is_text_and_fits_the_screen(page, url):
    paths = []
    page.on("request", lambda request: paths.append(request.url))
    page.emulate_media(color_scheme="dark")
    page.goto(url)
    steer(page, guided_choice=[HOSTILE], enable_thinking=False)
    question = "<img src=/pixel onerror=window.pwned=1>"
    answer = say(page, question).locator(".answer")
    expect(answer.locator("pre").last).to_contain_text("a phone's screen</b>")
    expect(answer).to_contain_text("<script>window.pwned = 1</script>")
    expect(answer.locator("td strong")).to_have_text("1")
    answer.get_by_text("a link").click()
    assert page.locator("main :is(img, script, b, [href])").count() == 0
    assert page.evaluate("window.pwned") is None
    assert not [path for path in paths if "pixel" in path or not path.startswith(url)]
    assert page.evaluate("document.getElementById('scroller').scrollWidth") <= page.viewport_size["width"]
    picture(page, "hostile")

    with panel(page, "server"):
        page.get_by_label("Theme").select_option("light")
        expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
        picture(page, "server")
    expect(page.locator("#chat-list .title")).to_have_text(question)


def test_the_policy_stops_what_a_sanitiser_might_miss(browser, url):
    page = browser.new_page()
    page.goto(url)
    unsafe = '<img src="/health" onerror="window.pwned = 1"><img src="http://127.0.0.1:1/pixel">'
    page.route("**/page/markdown", lambda route: route.fulfill(json={"html": unsafe}))
    page.evaluate("window.refused = []; addEventListener('securitypolicyviolation', (e) => refused.push(e.blockedURI))")
    expect(say(page, "Say tiger.").locator(".answer img")).to_have_count(2)
    wait_for(page, lambda: {"inline", "http://127.0.0.1:1/pixel"} <= set(page.evaluate("window.refused")))
    assert page.evaluate("window.pwned") is None
    page.close()
