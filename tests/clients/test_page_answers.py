"""Reading an answer on the chat page: its rendering, copying it, and a narrow screen."""

import re

import pytest
from browsing import PICK, begin, panel, picture, press, reply_with, say
from playwright.sync_api import expect

RICH = r"""The roots are \(x_1\) and $x_2$, for $5 or $10:

$$\cancel{y} \boxed{x = \frac{-b \pm \sqrt{b^2 - 4ac}}{2a}}$$

שלום, world!

name    size
i       1
wwww    2

See https://example.com/a_b.

```python
if a < 1: print("b")
```"""
WATCH_COPIES = """() => {
  window.copied = [];
  addEventListener("copy", () => copied.push(document.activeElement.value));
  const clipboard = {writeText: async (text) => copied.push(text)};
  Object.defineProperty(navigator, "clipboard", {get: () => (window.isRemote ? undefined : clipboard)});
}"""
# The demo model writes too fast to be caught in mid-reply, so `write` takes its place.
STREAM_BY_HAND = """() => {
  const send = window.fetch;
  const stream = new TransformStream();
  const writer = stream.writable.getWriter();
  const event = (content) => `data: ${JSON.stringify({choices: [{delta: {content}}]})}\\n\\n`;
  window.write = (content) => void writer.write(new TextEncoder().encode(event(content)));
  const isReply = (options) => options.body?.includes('"stream"');
  window.fetch = async (path, options) => (isReply(options) ? new Response(stream.readable) : send(path, options));
}"""
LEFT_OF = """(paragraph, text) => {
  const range = new Range();
  const node = [...paragraph.childNodes].find((node) => node.data?.includes(text));
  range.setStart(node, node.data.indexOf(text));
  range.setEnd(node, node.data.indexOf(text) + text.length);
  return range.getBoundingClientRect().left;
}"""


def test_maths_code_columns_links_and_right_to_left_text_are_rendered(page, url):
    page.goto(url)
    answer = reply_with(page, RICH)
    expect(answer.locator(".keyword")).to_have_text("if")
    expect(answer.locator("math")).to_have_count(3)
    expect(answer).to_contain_text("for $5 or $10:")
    above, below = (part.bounding_box() for part in answer.locator("mfrac > *").all())
    assert above["y"] + above["height"] <= below["y"]
    expect(answer.locator("math > mrow").last).to_have_css("border-top-width", "1px")
    expect(answer.get_by_text("שלום")).to_have_css("direction", "rtl")
    lefts = [answer.locator(".columns").evaluate(LEFT_OF, text) for text in ["size", "1", "2"]]
    assert max(lefts) - min(lefts) < 1
    expect(answer.get_by_role("link")).to_have_attribute("href", "https://example.com/a_b")
    picture(page, "rich")


def test_a_selection_and_copy_work_while_a_reply_streams(page, url):
    page.goto(url)
    page.evaluate(WATCH_COPIES)
    page.evaluate(STREAM_BY_HAND)
    turn = say(page, "Go on.", "writing")

    def write(text, shown):
        page.evaluate("text => write(text)", text)
        expect(turn.locator(".answer p").last).to_have_text(shown)

    write("```python\nprint(1)\n```\n\none", "one")
    turn.locator(".answer p").evaluate("({firstChild: text}) => getSelection().setBaseAndExtent(text, 0, text, 3)")
    write(" two", "one two")
    assert page.evaluate("getSelection().toString()") == "one"
    turn.locator(".listing button").hover()
    page.mouse.down()
    write(" three", "one two three")
    page.mouse.up()
    press(turn.locator(".actions"), "Copy")
    assert page.evaluate("copied") == ["print(1)\n", "```python\nprint(1)\n```\n\none two three"]


def test_copy_works_on_a_page_from_another_machine(page, url):
    begin(page, url, "tiger")
    page.evaluate(WATCH_COPIES)
    page.evaluate("window.isRemote = true")
    press(page, "Copy")
    assert page.evaluate("copied") == ["You said tiger."]


def luminance(colour):
    """As WCAG 2 defines it."""
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_masked_reasoning_has_enough_contrast(page, url, theme):
    page.goto(url)
    with panel(page, "server"):
        page.get_by_label("Theme").select_option(theme)
    text = say(page, PICK).locator(".masked p").evaluate("node => getComputedStyle(node).color")
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    dark, light = sorted([luminance(text), luminance(paper)])
    assert (light + 0.05) / (dark + 0.05) >= 4.5


def test_nothing_overflows_320_pixels(page, start):
    page.set_viewport_size({"width": 320, "height": 568})
    page.goto(start("--model-name", "a-very-long-name/" * 5).url)
    expect(reply_with(page, RICH).locator("math")).to_have_count(3)
    widths = "[document.documentElement, ...document.querySelectorAll('#scroller, nav, aside, dialog')]"
    overflows = f"{widths}.filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.id || box.tagName)"
    assert page.evaluate(overflows) == []
    picture(page, "narrow")
    for name in ["chats", "server"]:
        with panel(page, name):
            assert page.evaluate(overflows) == []
    press(page, "Chat settings")
    assert page.evaluate(overflows) == []
