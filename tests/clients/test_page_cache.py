"""The chat page prepares the server's cache for a chat that is opened, and clears it of one that is deleted."""

import json

import pytest
from browsing import (
    CHAT,
    PICK,
    RECALL,
    RELEASED,
    another_tab,
    begin,
    install,
    picture,
    press_in_list,
    say,
    steer,
    stored,
    wait_for,
)
from playwright.sync_api import expect

FORGET = "**/cache?*"


@pytest.fixture(autouse=True)
def questions(page):
    """What the page has asked the user, who always agrees."""
    asked = []
    page.context.on("dialog", lambda dialog: (asked.append(dialog.message), dialog.accept()))
    return asked


def files(folder):
    return {path for path in folder.glob("v1/*/*") if not path.suffix}


def is_prefill(request):
    return request.headers.get("x-is-prefill") == "true"


def prefilled(page):
    """Waits, at the end of a `with`, for a prefill to succeed."""
    return page.expect_response(lambda response: is_prefill(response.request) and response.ok)


def wait_until_forgotten(page):
    wait_for(page, lambda: "ruminate.deleted" not in stored(page))


def tokens(turn, kind):
    return int(turn.locator(f".legend .{kind}").inner_text().split()[0])


def test_deleting_a_chat_takes_it_from_the_server_and_leaves_the_others(page, start, tmp_path, questions):
    begin(page, start("--cache-dir", tmp_path).url)
    page.get_by_label("Preserved").check()
    say(page, "Say tiger.")
    press_in_list(page, "New chat")
    say(page, PICK)

    def is_on_disk(text):
        return any(text in path.read_bytes() for path in files(tmp_path) if path.parent.name == "ledger")

    wait_for(page, lambda: is_on_disk(b"The secret is"))
    press_in_list(page, f"Delete {PICK}")
    assert "server forgets" in questions[0]
    wait_until_forgotten(page)
    assert not is_on_disk(b"The secret is")
    assert {path.parent.name for path in files(tmp_path)} == {"pages", "ledger", "roots"}
    assert len(list(tmp_path.glob("v1/roots/*"))) == 1
    press_in_list(page, "Delete Say tiger.")
    wait_until_forgotten(page)
    assert not files(tmp_path)


def test_a_chat_that_was_deleted_while_the_server_was_down_is_forgotten_later(page, start, tmp_path):
    server = start("--cache-dir", tmp_path)
    begin(page, server.url, "tiger")
    server.terminate()
    server.wait()
    press_in_list(page, "Delete Say tiger.")
    expect(page.locator("#unforgotten")).to_be_visible()
    picture(page, "unforgotten")
    assert files(tmp_path) and "tiger" not in stored(page)
    context = page.context
    page.close()

    start("--cache-dir", tmp_path, port=server.url.rsplit(":", 1)[1])
    later = context.new_page()
    later.goto(server.url)
    wait_until_forgotten(later)
    assert not files(tmp_path)


def test_a_server_that_refuses_to_forget_is_asked_again(page, start, tmp_path):
    begin(page, start("--cache-dir", tmp_path).url, "tiger")
    page.route(FORGET, lambda route: route.fulfill(status=503, json={"error": {"message": "Busy."}}))
    press_in_list(page, "Delete Say tiger.")
    expect(page.locator("#unforgotten")).to_be_visible()
    assert files(tmp_path)
    page.unroute(FORGET)
    expect(page.locator("#unforgotten")).to_be_hidden()
    assert not files(tmp_path)


@pytest.mark.parametrize("where", ["here", "in another tab"])
def test_a_reply_in_progress_leaves_nothing_of_its_deleted_chat(page, start, tmp_path, where):
    server = start("--cache-dir", tmp_path)
    begin(page, server.url, "tiger")
    other = another_tab(page)
    steer(page, ignore_eos=True)
    expect(say(page, "Say glass.", "writing").locator(".answer")).to_contain_text("glass")
    press_in_list(page if where == "here" else other, "Delete Say tiger.")
    expect(page.locator(".turn")).to_have_count(0)
    wait_until_forgotten(page)
    server.terminate()
    server.wait()
    assert not files(tmp_path)


def test_a_chat_of_an_earlier_release_is_prefilled_when_opened_and_its_deletion_says_what_stays(page, url, questions):
    install(page, url, RELEASED)
    with prefilled(page):
        press_in_list(page, PICK)
    turn = say(page, "Say tiger.")
    assert tokens(turn, "cached") > tokens(turn, "computed")
    press_in_list(page, f"Delete {PICK}")
    assert "earlier release" in questions[0]


def test_switching_the_mode_prefills_the_history_as_that_mode_shows_it(page, start):
    begin(page, start("--no-prewarm").url)
    page.get_by_label("Preserved").check()
    say(page, PICK)
    say(page, RECALL)
    with prefilled(page):
        page.get_by_label("Interleaved").check()
    switched = tokens(say(page, "Say tiger."), "computed")
    expect(page.get_by_text("Cache miss")).to_have_count(0)

    press_in_list(page, "New chat")
    alone = say(page, "Say tiger.")
    assert tokens(alone, "cached") == 0, "chats share nothing"
    assert switched <= tokens(alone, "computed")


def test_a_prefill_ends_when_its_chat_is_left_never_runs_beside_its_reply_and_fails_in_silence(page, url):
    begin(page, url, "tiger")
    held = []
    page.route(CHAT, lambda route: held.append(route))
    page.reload()
    wait_for(page, lambda: held)
    assert not page.evaluate("prefillSignal.aborted")
    press_in_list(page, "New chat")
    assert page.evaluate("prefillSignal.aborted")

    press_in_list(page, "Say tiger.")
    wait_for(page, lambda: len(held) == 2)
    held[1].fulfill(status=500, body=json.dumps({"error": {"message": "Broken."}}))
    say(page, "Say glass.", "writing")
    page.get_by_label("Preserved").check()
    wait_for(page, lambda: len(held) >= 3)
    held[2].continue_()
    expect(page.locator(".turn").last).to_have_attribute("data-state", "done")
    assert [is_prefill(route.request) for route in held] == [True, True, False]
    expect(page.locator(".notice:visible")).to_have_count(0)


def test_a_page_of_another_origin_cannot_make_the_server_forget(page, browser, start, tmp_path):
    url = start("--cache-dir", tmp_path).url
    begin(page, url, "tiger")
    foreign = browser.new_page()
    foreign.goto(f"{start().url}/health")
    attempt = "([url, mode]) => fetch(url, {method: 'DELETE', mode}).then(() => 'sent', () => 'refused')"
    for mode in ["cors", "no-cors"]:
        assert foreign.evaluate(attempt, [f"{url}/cache", mode]) == "refused"
    foreign.close()
    assert files(tmp_path)
