"""Races two running servers, with the same model and vision tower, to the first token after a new image.

Usage: race_images.py OURS_URL PEER_URL [--sizes 640x480,1280x800] [--rounds 3]

Times are taken from outside, the two servers in turn, on identical PNGs of noise. A small image comes first, so that
both have loaded their towers. Each row gives the prompt's tokens, each round's seconds, and the median of the ratios.
"""

import argparse
import base64
import io
import random
import statistics

from PIL import Image
from race import timed_usage


def new_image(width: int, height: int) -> str:
    file = io.BytesIO()
    Image.frombytes("RGB", (width, height), random.randbytes(3 * width * height)).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def first_token(url: str, image: str) -> tuple[float, int]:
    """The seconds that a reply of one token takes, and the tokens of its prompt."""
    content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": "What is this?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
    seconds, usage = timed_usage(f"{url}/v1/chat/completions", body)
    return seconds, usage["prompt_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs=2)
    parser.add_argument("--sizes", default="640x480,1280x800")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for url in args.urls:
        first_token(url, new_image(128, 128))
    for size in args.sizes.split(","):
        images = [new_image(*map(int, size.split("x"))) for _ in range(args.rounds)]
        rounds = [[first_token(url, image) for url in args.urls] for image in images]
        for name, results in zip(("ours", "peer"), zip(*rounds, strict=True), strict=True):
            print(f"{size} {name}: {results[0][1]} tokens,", ", ".join(f"{seconds:.2f} s" for seconds, _ in results))
        print(f"{size} ratio: {statistics.median(ours[0] / peer[0] for ours, peer in rounds):.2f}")


if __name__ == "__main__":
    main()
