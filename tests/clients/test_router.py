"""Two workers behind vllm-router."""

import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, closing, suppress

import openai
import pytest

WORDS = "apple river stone cloud green paper music light".split()


def free_port():
    with closing(socket.create_server(("127.0.0.1", 0))) as probe:
        return str(probe.getsockname()[1])


def served(worker):
    metrics = urllib.request.urlopen(f"{worker.url}/metrics").read().decode()
    return int(metrics.split('ruminate_requests_total{outcome="finished"} ')[1].split()[0])


@pytest.fixture
def cluster(start):
    workers = [start(), start()]
    port = free_port()
    # Its metrics listener is the only other socket that it opens, so that is bound too.
    loopback = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    ]
    policy = ["--policy", "cache_aware", "--cb-failure-threshold", "2", "--worker-startup-check-interval", "1"]
    command = [sys.executable, "-m", "vllm_router.launch_router", "--worker-urls", *(w.url for w in workers)]
    router = subprocess.Popen(command + loopback + policy)
    try:
        for _ in range(300):
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/models"):
                break
            time.sleep(0.1)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0), workers
    finally:
        router.kill()
        router.wait()


def opening(word):
    """Long enough that conversations share too little of their start for the router to count it."""
    answer = {"role": "assistant", "content": f"You said {word}."}
    return [{"role": "user", "content": f"Say {word}."}, answer] * 2


def test_conversations_keep_their_cache_and_outlive_a_worker(cluster):
    client, workers = cluster
    histories = [opening(word) for word in WORDS]

    def ask(history, text, ignore_eos=False, **settings):
        messages = [*history, {"role": "user", "content": text}]
        flags = {"chat_template_kwargs": {"clear_thinking": False}, "ignore_eos": ignore_eos}
        return client.chat.completions.create(model="demo", messages=messages, extra_body=flags, **settings)

    def say(history, text, **settings):
        reply = ask(history, text, **settings)
        history += [{"role": "user", "content": text}, reply.choices[0].message]
        return reply

    # A new conversation goes to the worker with the fewest open requests, so endless ones spread them.
    with ExitStack() as streams:
        for history in histories:
            streams.enter_context(ask(history, "Say lemon.", ignore_eos=True, stream=True))
    last = [say(history, "Say lemon.") for history in histories]
    for question in ["Say tiger.", "Pick a secret number."]:
        for seed, history in enumerate(histories):
            before = last[seed]
            last[seed] = say(history, question, temperature=0.5, seed=seed)
            assert last[seed].usage.prompt_tokens_details.cached_tokens >= before.usage.total_tokens - 1
    assert [served(worker) for worker in workers] == [12, 12]

    workers[0].kill()
    workers[0].wait()
    for history, picked in zip(histories, last, strict=True):
        expected = picked.choices[0].message.reasoning_content.strip().replace("The secret is", "It was")
        assert say(history, "What was the secret?").choices[0].message.content == expected
