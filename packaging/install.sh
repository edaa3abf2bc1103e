#!/bin/sh
# Installs ruminate's binary on Linux or macOS: sh install.sh [--cuda] [--to FOLDER] [--from URL|FOLDER]
set -eu

# The release workflow writes the release's address here. Without one, the archive is looked for beside this script.
release=

fail() {
  echo "error: $1" >&2
  exit 1
}

fetch() {
  if [ -d "$source" ]; then cp "$source/$1" "$work/$1"; else curl -fsSL -o "$work/$1" "$source/$1"; fi ||
    fail "cannot get $1 from $source; name another place with --from"
}

# One function, so that a download of this script that is cut short runs nothing.
main() {
  source=${release:-$(dirname "$0")}
  folder=$HOME/.local/bin
  flavour=
  while [ $# -gt 0 ]; do
    case $1 in
      --cuda) flavour=-cuda ;;
      --to) folder=${2:?name a folder} && shift ;;
      --from) source=${2:?name a URL or a folder} && shift ;;
      *) fail "$1 is no option; there are --cuda, --to FOLDER and --from URL|FOLDER" ;;
    esac
    shift
  done

  case $(uname -sm)$flavour in
    "Linux x86_64"*) name=ruminate-x86_64-unknown-linux-gnu$flavour ;;
    "Darwin arm64") name=ruminate-aarch64-apple-darwin ;;
    *) fail "there is no binary for $(uname -sm)$flavour; build from source with: cargo install --locked --path ." ;;
  esac

  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  fetch "$name.tar.gz"
  fetch "$name.tar.gz.sha256"
  if command -v sha256sum > /dev/null; then hash=sha256sum; else hash="shasum -a 256"; fi
  (cd "$work" && $hash -c "$name.tar.gz.sha256" > /dev/null 2>&1) ||
    fail "$name.tar.gz does not match its checksum; nothing was installed, so try again"

  tar -xzf "$work/$name.tar.gz" -C "$work"
  mkdir -p "$folder"
  install -m 755 "$work/$name/ruminate" "$folder/ruminate"
  "$folder/ruminate" --version || fail "it does not start here; it needs glibc 2.35"
  case :$PATH: in
    *:"$folder":*) echo "Installed. Try: ruminate serve" ;;
    *) echo "Installed in $folder, which is not on your PATH. Add it, and try: ruminate serve" ;;
  esac
}

main "$@"
