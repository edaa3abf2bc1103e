"""Real SmolVLM-256M reads a sign, through each protocol's SDK and the page. The first run downloads 0.5 GB."""

import base64
import json
import struct
import subprocess
import urllib.request
from pathlib import Path

import anthropic
import openai
import pytest
from browsing import hand_over, last_request, picture, say, steer, stored
from conftest import BINARY, servers
from playwright.sync_api import expect

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGES = Path(__file__).parents[1] / "images"
EXPECTED = json.loads((IMAGES / "SmolVLM-answers/expected.json").read_text())
SIGN_FILE = (IMAGES / "SmolVLM-answers/sign.png").read_bytes()
SIGN = base64.b64encode(SIGN_FILE).decode()
SIGN_URL = f"data:image/png;base64,{SIGN}"
QUESTION = "What does the sign say?"


def answer(case):
    return EXPECTED[case]["text"].removesuffix("<end_of_utterance>").strip()


@pytest.fixture(scope="module")
def smolvlm():
    """Starts servers of the real model."""
    pulled = subprocess.run([BINARY, "pull", MODEL], capture_output=True, text=True)
    if "cannot list it" in pulled.stderr:
        pytest.skip("the hub cannot be reached")
    assert pulled.returncode == 0, pulled.stderr
    with servers() as start:
        yield lambda *flags: start("--model", pulled.stdout.strip(), "--temperature", "0", *flags).url


@pytest.fixture(scope="module")
def tiled(smolvlm):
    return smolvlm()


@pytest.fixture(scope="module")
def whole(smolvlm):
    return smolvlm("--image-tokens", "64")


@pytest.mark.parametrize("case", ["tiled", "whole"])
def test_chat_completions_equal_transformers(request, case):
    url = request.getfixturevalue(case)
    content = [{"type": "image_url", "image_url": {"url": SIGN_URL}}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": content}]
    tokens = json.load(urllib.request.urlopen(f"{url}/tokenize", json.dumps({"messages": messages}).encode()))
    assert tokens["tokens"] == EXPECTED[case]["prompt"]
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    choice = client.chat.completions.create(model=MODEL, messages=messages, logprobs=True).choices[0]
    assert choice.message.content.strip() == answer(case)
    scores = [token.logprob for token in choice.logprobs.content]
    assert scores == pytest.approx(EXPECTED[case]["greedy_logprobs"][: len(scores)], abs=0.1)


def test_responses(tiled):
    content = [{"type": "input_image", "image_url": SIGN_URL}, {"type": "input_text", "text": QUESTION}]
    client = openai.OpenAI(base_url=f"{tiled}/v1", api_key="none")
    response = client.responses.create(model=MODEL, input=[{"role": "user", "content": content}])
    assert response.output_text.strip() == answer("tiled")


def test_messages(tiled):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": SIGN}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
    reply = anthropic.Anthropic(base_url=tiled, api_key="none").messages.create(
        model=MODEL, max_tokens=20, messages=messages
    )
    assert reply.content[0].text.strip() == answer("tiled")


def test_the_page_takes_a_pasted_or_dropped_picture_and_keeps_it(page, whole):
    page.goto(whole)
    hand_over(page, "paste" if page.viewport_size["width"] > 500 else "drop", "sign.png", "image/png", SIGN_FILE)
    expect(page.locator("#attached img")).to_be_visible()
    expect(say(page, QUESTION).locator(".answer")).to_have_text(answer("whole"))
    page.reload()
    expect(page.get_by_alt_text("sign.png")).to_have_js_property("naturalWidth", 700)
    picture(page, "picture")


def test_the_page_converts_a_large_picture_of_any_format_that_the_browser_reads(page, start):
    width, height = 3000, 1000
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + 3 * width * height, 54, 40, width, height, 1, 24)
    page.goto(start("--model", IMAGES / "GLM-4.1V-vision").url)
    files = {"photo.bmp": header + bytes(range(250)) * (3 * width * height // 250), "broken.png": b"text"}
    chosen = [{"name": name, "mimeType": f"image/{name[-3:]}", "buffer": data} for name, data in files.items()]
    page.locator("#attach-files").set_input_files(chosen)
    expect(page.locator("#refused-files")).to_contain_text("broken.png cannot be read as a picture")
    steer(page, max_tokens=1)
    say(page, "Look.", "cut")
    assert last_request(page)["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/jpeg;")
    assert len(stored(page)) < 600_000


def test_the_page_says_that_a_model_reads_text_only(page, url):
    page.goto(url)
    expect(page.locator("#toy")).to_be_visible()
    hand_over(page, "paste", "sign.png", "image/png", SIGN_FILE)
    expect(page.locator("#refused-files")).to_contain_text("this model reads text only")
