name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        include:
          # The oldest image, as a binary needs the glibc that it was built with.
          - { name: linux, os: ubuntu-22.04 }
          - { name: linux-cuda, os: ubuntu-22.04, flavour: cuda }
          - { name: macos, os: macos-latest }
          - { name: windows, os: windows-latest }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      CARGO_PROFILE_RELEASE_STRIP: symbols
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - if: matrix.flavour == 'cuda'
        uses: mamba-org/setup-micromamba@v2
      - if: matrix.flavour == 'cuda'
        run: packaging/build-cuda
      - if: matrix.flavour != 'cuda'
        run: |
          cargo build --release --locked
          target/release/ruminate chat demo "Say tiger." --device cpu | grep "You said tiger."
      - run: packaging/archive ${{ matrix.flavour }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: target/dist/*.tar.gz*

  publish:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: |
          address=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME
          sed "s|^release=$|release=$address|" packaging/install.sh > dist/install.sh
          gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
