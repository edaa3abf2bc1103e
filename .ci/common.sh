# Sourced by the other scripts: goes to the repository's root, and installs tools outside it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
tools=${RUMINATE_CI_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/ruminate-ci}
mkdir -p "$tools"
export CARGO_PROFILE_DEV_DEBUG=0

apt_install() {
  local as_root
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -q
  $as_root apt-get install -qy "$@"
}

# Puts a CUDA toolkit on the path; no GPU or driver is needed to build with it.
# 12.8 is the oldest that compiles for Blackwell, and what it makes runs on driver 570.
use_cuda_toolkit() {
  local cuda=$tools/cuda-12.8
  if [ ! -x "$cuda/bin/nvdisasm" ]; then
    micromamba create -q -y -p "$cuda" -c conda-forge cuda-version=12.8 \
      cuda-nvcc cuda-cudart-dev cuda-cuobjdump cuda-nvdisasm >&2
  fi
  export PATH=$PATH:$cuda/bin CUDA_HOME=$cuda NVCC_CCBIN=/usr/bin/g++
}

# The clang that checks the Metal source, compiles it to PTX, and counts its registers. Their limit is for version 19.
use_clang() {
  [ -x "$tools/clang-19/bin/clang" ] || micromamba create -q -y -p "$tools/clang-19" -c conda-forge clang=19 >&2
  export PATH=$tools/clang-19/bin:$PATH
}
