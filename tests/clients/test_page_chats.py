"""Whole chats on the page: export, import, and deleting a message."""

import json
import subprocess

import pytest
from browsing import (
    PICK,
    RECALL,
    RELEASED,
    another_tab,
    begin,
    install,
    last_request,
    panel,
    press,
    press_in_list,
    say,
    shows,
    stored,
    wait_for,
)
from conftest import BINARY
from playwright.sync_api import expect


@pytest.fixture(autouse=True)
def confirm(page):
    page.context.on("dialog", lambda dialog: dialog.accept())


def export(page, button, path):
    with page.expect_download() as download:
        button.click()
    download.value.save_as(path)
    return path


def import_file(page, path, outcome):
    """Firefox opens only one file chooser for Playwright, so this goes past the button."""
    page.locator("#import-files").set_input_files(path)
    expect(page.locator("#transfer")).to_contain_text(outcome)


def terminal(script, *flags):
    command = [BINARY, "chat", *flags]
    return subprocess.run(command, input=script, capture_output=True, text=True, check=True).stdout


def test_export_and_import_keep_every_chat_and_version(page, start, tmp_path):
    install(page, start().url, RELEASED)
    say(page, "Say tiger.")
    press(page, "Edit")
    page.get_by_label("Edited message").fill("Say glass.")
    press(page, "Send again")
    shows(page, "glass")
    with panel(page, "chats"):
        file = export(page, page.locator("#export-all"), tmp_path / "chats.json")

    # Another port is another origin, with storage of its own.
    page.goto(start().url)
    import_file(page, file, "Imported 2 chats.")
    import_file(page, file, "Imported 0 chats; 2 already here.")
    press_in_list(page, "Say glass.")
    press(page, "Previous version")
    shows(page, "tiger")
    press_in_list(page, PICK)
    expect(page.get_by_label("Preserved")).to_be_checked()
    expect(page.locator(".answer")).to_have_text(["I have picked one.", "It was"])
    expect(page.locator(".reasoning p").first).to_have_text("The secret is 4 7 1 9.")


def test_a_chat_goes_from_the_terminal_to_the_page_and_back(page, url, tmp_path):
    shown = terminal(f"/mode preserved\n{PICK}\n/save {tmp_path / 'there.json'}")
    recalled = "It was" + shown.split("The secret is")[1].splitlines()[0]
    page.goto(url)
    with page.expect_file_chooser() as chooser:
        press_in_list(page, "Import")
    chooser.value.set_files(tmp_path / "there.json")
    press_in_list(page, PICK)
    expect(say(page, RECALL).locator(".answer")).to_have_text(recalled)
    press(page, "Chat settings")
    file = export(page, page.locator("#export"), tmp_path / "back.json")
    assert terminal("/retry", "--resume", file).count(recalled) == 2


def test_a_file_that_is_no_export_changes_nothing(page, url, tmp_path):
    begin(page, url, "tiger")
    before = stored(page)
    good = {"messages": [{"role": "user", "content": "Hi"}]}
    for contents, outcome in [
        ("<html>", "holds no chats"),
        ({"version": 2, "chats": []}, "upgrade"),
        ({"version": 1, "chats": [good, {"page": {"turns": [{"id": "a.b"}]}}]}, "damaged"),
    ]:
        file = tmp_path / "file.json"
        file.write_text(contents if isinstance(contents, str) else json.dumps({"format": "ruminate-chats"} | contents))
        import_file(page, file, outcome)
        assert stored(page) == before


def test_a_deleted_message_leaves_the_chat_the_browser_and_the_server(page, start, tmp_path):
    begin(page, start("--cache-dir", tmp_path).url, "tiger", "glass", "apple")
    other = another_tab(page)

    def is_on_disk():
        return any(b"glass" in path.read_bytes() for path in tmp_path.glob("v1/ledger/*") if not path.suffix)

    wait_for(page, is_on_disk)
    press(page.locator(".turn").nth(1), "Delete")
    for tab in [page, other]:
        shows(tab, "tiger", "apple")
    wait_for(page, lambda: "ruminate.deleted" not in stored(page))
    assert "glass" not in stored(page) and not is_on_disk()
    page.reload()
    say(page, "Say tiger.")
    assert "glass" not in str(last_request(page)) and len(last_request(page)["messages"]) == 5


def test_a_message_of_an_earlier_releases_chat_can_be_deleted(page, url):
    install(page, url, RELEASED)
    press_in_list(page, PICK)
    press(page.locator(".turn").first, "Delete")
    page.reload()
    expect(page.locator(".question")).to_have_text([RECALL])
    assert "4 7 1 9" not in stored(page)


def test_deleting_a_chat_by_keyboard_keeps_the_focus_in_the_list(page, url):
    begin(page, url, "tiger")
    press_in_list(page, "New chat")
    say(page, "Say glass.")
    with panel(page, "chats") as chats:
        for deleted, focused in [("Say glass.", "Say tiger."), ("Say tiger.", "New chat")]:
            chats.get_by_role("button", name=f"Delete {deleted}").press("Enter")
            expect(chats.get_by_role("button", name=focused, exact=True)).to_be_focused()
