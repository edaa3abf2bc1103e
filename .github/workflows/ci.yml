name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  macos:
    runs-on: macos-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - run: xcrun -sdk macosx metal -std=metal3.0 -fno-fast-math -c kernels/src/gpu/source/metal.metal -o kernels.air
      - run: cargo test --release
        env:
          RUMINATE_DEVICE: cpu
      # On the runner's GPU if that can run the kernels, and otherwise on its CPU.
      - run: target/release/ruminate doctor --checkpoints tests/checkpoints
