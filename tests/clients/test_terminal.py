"""`ruminate chat` on a real terminal."""

import os
import pty
import re
import select
import subprocess
import termios

import pytest
from conftest import BINARY

COLUMNS = 30


class Terminal:
    def __init__(self, *flags):
        self.screen, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, COLUMNS))
        command = [BINARY, "chat", "--no-history", *flags]
        environment = os.environ | {"TERM": "xterm"}
        self.process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)

    def answer(self, keys):
        """Types at once, as a paste does. Returns what is shown until the prompt that follows a note."""
        os.write(self.screen, keys.encode())
        raw = b""
        while not re.search(r"\]\n.*> $", text := plain(raw), re.DOTALL):
            assert select.select([self.screen], [], [], 60)[0], text
            raw += os.read(self.screen, 4096)
        return text


def plain(raw):
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\r", "", raw.decode(errors="replace"))


@pytest.fixture
def terminal():
    terminal = Terminal("--max-tokens", "30")
    yield terminal
    terminal.process.kill()
    terminal.process.wait()


def test_lines_break_between_words(terminal):
    shown = terminal.answer("")
    assert "Ctrl-C stops a reply" in " ".join(shown.split())
    too_long = [line for line in shown.splitlines() if len(line) > COLUMNS]
    assert all("ggml-org/" in line for line in too_long), "only a word that is longer than a line may pass its end"


@pytest.mark.parametrize("keys", ["one\x1b\rtwo\r", '"""\rone\rtwo\r"""\r'])
def test_a_message_of_several_lines(terminal, keys, tmp_path):
    terminal.answer("")
    terminal.answer(keys)
    terminal.answer(f"/save {tmp_path / 'chat.json'}\r")
    assert '"content": "one\\ntwo"' in (tmp_path / "chat.json").read_text()
