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
      - name: Compile each Metal library with Apple's compiler
        run: |
          compile() { xcrun -sdk macosx metal -std=metal3.0 -fno-fast-math -c "$@" -o kernels.air; }
          for library in kernels/src/gpu/source/metal/*.metal; do compile "$library"; done
          compile -DGATE_FORMAT=Q4_K -DMAIN_FORMAT=Q6_K kernels/src/gpu/source/metal/products.metal
      - run: cargo test --release
        env:
          RUMINATE_DEVICE: cpu
      # A hosted runner's virtual GPU is too old for the kernels, so this checks the CPU's only.
      - run: target/release/ruminate doctor --device cpu --checkpoints tests/checkpoints
