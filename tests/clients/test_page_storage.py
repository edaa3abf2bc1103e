"""Nothing that the chat page has shown is lost until the user deletes it."""

import json

import pytest
from browsing import (
    CHAT,
    PICK,
    RECALL,
    RELEASED,
    another_tab,
    begin,
    hold,
    install,
    picture,
    press,
    press_in_list,
    say,
    shows,
    steer,
    stored,
)
from playwright.sync_api import expect

FILL = """() => {
  for (let size = 1 << 22, count = 0; size >= 1; ) {
    try { localStorage.setItem(`filler${count++}`, "x".repeat(size)); } catch { size >>= 1; }
  }
}"""


@pytest.fixture(autouse=True)
def confirm(page):
    page.context.on("dialog", lambda dialog: dialog.accept())


def edit_first(page, text):
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").fill(text)
    page.keyboard.press("Enter")


def test_two_tabs_on_one_chat_keep_both_turns(page, url):
    begin(page, url, "tiger")
    other = another_tab(page)
    request = hold(page, "Say glass.")
    expect(other.locator(".turn")).to_have_count(2)
    say(other, "Say apple.")
    other.get_by_role("button", name="Edit").first.click()
    other.get_by_label("Edited message").fill("half a thought")
    request.continue_()
    for tab in [page, other, another_tab(page)]:
        shows(tab, "tiger", "glass", "apple")
    expect(other.get_by_label("Edited message")).to_have_value("half a thought")


def test_one_tab_edits_what_another_is_going_on_from(page, url):
    begin(page, url, "tiger")
    other = another_tab(page)
    request = hold(page, "Say glass.")
    edit_first(other, "Say apple.")
    shows(other, "apple")
    request.continue_()
    shows(page, "tiger", "glass")
    page.reload()
    press(page, "Next version")
    shows(page, "apple")
    press(page, "Previous version")
    shows(page, "tiger", "glass")


@pytest.mark.parametrize("where", ["here", "in another tab"])
def test_a_chat_that_is_deleted_in_mid_reply_stays_deleted(page, url, where):
    begin(page, url, "tiger")
    other = another_tab(page)
    steer(page, ignore_eos=True)
    expect(say(page, "Say glass.", "writing").locator(".answer")).to_contain_text("glass")
    press_in_list(page if where == "here" else other, "Delete Say tiger.")
    for tab in [page, other]:
        expect(tab.locator(".turn")).to_have_count(0)
    expect(page.locator("#requests")).to_have_text("None.")
    say(other, "Say apple.")
    page.reload()
    expect(page.locator("#chat-list .title")).to_have_text(["Say apple."])
    assert "tiger" not in stored(page) and "glass" not in stored(page)


HALF_A_REPLY = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
FAILURES = {
    "unreachable": lambda route: route.abort(),
    "refused": lambda route: route.fulfill(status=429, json={"error": {"message": "Too many."}}),
    "broken off": lambda route: route.fulfill(body=HALF_A_REPLY),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_regenerate_or_edit_leaves_the_chat_as_it_was(page, url, failure):
    begin(page, url, "tiger", "glass")
    page.route(CHAT, FAILURES[failure])
    press(page, "Regenerate")
    expect(page.locator("#failure")).to_be_visible()
    shows(page, "tiger", "glass")
    page.reload()
    edit_first(page, "Say apple.")
    expect(page.locator("#failure")).to_be_visible()
    shows(page, "tiger", "glass")
    expect(page.get_by_label("Edited message")).to_have_value("Say apple.")
    picture(page, "failed-edit")

    page.reload()
    shows(page, "tiger", "glass")
    expect(page.locator(".versions:visible")).to_have_count(2 if failure == "broken off" else 1)
    page.get_by_role("button", name="Next version").first.click()
    expect(page.locator(".question")).to_have_text("Say apple.")
    expect(page.locator(".answer")).to_have_text("Half" if failure == "broken off" else "")
    page.unroute(CHAT)
    press(page, "Try again")
    shows(page, "apple")


@pytest.mark.parametrize("ending", ["stop", "reload"])
def test_a_regenerate_that_is_given_up_leaves_the_answer(page, url, ending):
    begin(page, url, "tiger")
    page.route(CHAT, lambda route: None)
    press(page, "Regenerate")
    expect(page.locator(".turn")).to_have_attribute("data-state", "writing")
    if ending == "stop":
        press(page, "Stop")
    else:
        page.reload()
    shows(page, "tiger")


def test_full_storage_loses_nothing_and_deleting_makes_room(page, url):
    old = json.loads(RELEASED["ruminate.chat.a1"])
    old["turns"][0]["answer"] = "long " * 2000
    install(page, url, {"ruminate.chat.a1": json.dumps(old)})
    say(page, "Say tiger.")
    page.evaluate(FILL)
    say(page, "Say glass.")
    expect(page.locator("#storage")).to_contain_text("not saved")
    press_in_list(page, "New chat")
    say(page, "Say apple.")
    page.reload()
    shows(page, "apple")
    press_in_list(page, "Say tiger.")
    shows(page, "tiger", "glass")
    picture(page, "full")

    press_in_list(page, f"Delete {PICK}")
    expect(page.locator("#storage")).to_be_hidden()
    other = another_tab(page)
    shows(other, "tiger", "glass")
    press_in_list(other, "Say apple.")
    shows(other, "apple")


def test_what_waited_for_room_goes_with_its_chat(page, url):
    begin(page, url, "tiger")
    page.evaluate(FILL)
    say(page, "Say glass.")
    questions = []
    page.on("dialog", lambda dialog: questions.append(dialog.type))
    page.goto(f"{url}/health")
    assert questions == ["beforeunload"]
    press_in_list(another_tab(page, url), "Delete Say tiger.")
    page.wait_for_function("!JSON.stringify({...localStorage}).includes('tiger')")
    page.goto(url)
    expect(page.locator("#storage")).to_be_hidden()
    expect(page.locator("#chat-list li")).to_have_count(0)
    assert "glass" not in stored(page)


@pytest.mark.parametrize("is_full", [False, True])
def test_the_chat_of_an_earlier_release_opens_whole_and_goes_on(page, url, is_full):
    install(page, url, RELEASED | {"ruminate.chat.damaged": '{"version": 1, "turns": [7]}'})
    if is_full:
        page.evaluate(FILL)
    press_in_list(page, PICK)
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    say(page, "Say tiger.")
    page.reload()
    expect(page.get_by_label("Preserved")).to_be_checked()
    expect(page.locator(".question")).to_have_text([PICK, RECALL, "Say tiger."])
    expect(page.locator(".answer")).to_contain_text(["I have picked one.", "It was", "tiger"])
    first, second = page.locator(".turn").all()[:2]
    expect(first.locator(".reasoning p")).to_have_text("The secret is 4 7 1 9.")
    expect(first).to_contain_text("19 generated")
    expect(second).to_contain_text("Stopped.")
