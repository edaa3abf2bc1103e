"""Checks ruminate on the real weights of a thinking model.

logprobs       compares log-probabilities with transformers, or with llama.cpp for a GGUF file
conversations  plays conversations with tools, in both thinking modes and on all three protocols; it fails on markup
               in an answer, a lost call, or a token that was computed needlessly
defaults       plays five turns with tools in each mode, with no setting but the mode; it fails on a reply that does not
               think or does not answer, and on a token that was computed needlessly
race           plays five conversations on ruminate and on llama.cpp, and reports what each computed and how long the
               first token took; it needs a GGUF file, and runs only if it is named

Comparing with transformers needs `pip install torch transformers`, and 4 bytes of memory for each parameter.
"""

import argparse
import shlex
import sys
from pathlib import Path

from . import conversations, defaults, logprobs, race
from .servers import Setup

PARTS = {"logprobs": logprobs.check, "conversations": conversations.check, "defaults": defaults.check, "race": race.run}
RELEASE_BINARY = Path(__file__).parents[3] / "target/release/ruminate"


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("check-real-model", description=__doc__, formatter_class=layout)
    add = parser.add_argument
    add("model", help="a checkpoint folder, a GGUF file, or owner/repo")
    add("--only", action="append", choices=PARTS, help="run this part, and others that are named so")
    add("--binary", default=str(RELEASE_BINARY), help="ruminate itself (default: this checkout's release build)")
    add("--flags", default=[], type=shlex.split, help="more flags for `ruminate serve`, as --flags='--cpu-moe 8'")
    add("--llama-server", default="llama-server", help="llama.cpp's server")
    add("--llama-flags", default=[], type=shlex.split, help="more flags for it")
    add("--original", help="the checkpoint that a GGUF was made from, to hold both runtimes against transformers")
    add("--text", type=Path, help="the text to score (default: a chapter of Python's own reference)")
    add("--tokens", type=int, default=512, help="how much of it to score (default: 512)")
    add("--thinking-budget", type=int, default=1024, help="tokens of reasoning in a reply (default: 1024)")
    add("--answer-tokens", type=int, default=256, help="tokens after them (default: 256)")
    arguments = vars(parser.parse_args())
    parts = arguments.pop("only") or ["logprobs", "conversations", "defaults"]
    setup = Setup(**arguments)
    failures = [failure for part in parts for failure in PARTS[part](setup)]
    for failure in failures:
        print(f"FAILED: {failure}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
