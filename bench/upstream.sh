#!/usr/bin/env bash
# Installs mamba-ssm and causal-conv1d where bench/upstream.py finds them, and nothing else does.
#
#   bench/upstream.sh       their Python sources alone, which hold the reference functions
#   bench/upstream.sh 90    their CUDA kernels too, for one compute capability; the wheels stay in dist/upstream
#
# The second form takes about 14 minutes of one core. It needs nvcc and a CUDA build of torch, but no GPU, and
# its wheels suit only that Python and torch. PYTHON names the environment's interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-.venv/bin/python}
folder=$("$python" -c 'import sys; print(sys.prefix)')/upstream
releases=(mamba-ssm==2.3.2.post1 causal-conv1d==1.7.0)
# Their builds need this environment's torch, and a cached wheel might be of the other form.
options=(--no-deps --no-build-isolation --no-cache-dir)
# Otherwise their builds look for a wheel on GitHub.
export MAMBA_FORCE_BUILD=TRUE CAUSAL_CONV1D_FORCE_BUILD=TRUE

pip_without_cuda() {
  MAMBA_SKIP_CUDA_BUILD=TRUE CAUSAL_CONV1D_SKIP_CUDA_BUILD=TRUE "$python" -m pip "$@" "${options[@]}"
}

if (($# == 0)); then
  pip_without_cuda install --upgrade --target "$folder" "${releases[@]}"
  exit
fi

[[ $1 =~ ^[0-9]+$ ]] || { echo "the compute capability is '$1'; expected a number such as 90" >&2; exit 2; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
pip_without_cuda download --no-binary :all: --dest "$scratch" "${releases[@]}"

# torch's headers include those of the CUDA libraries that pip installed with it.
CPATH=$("$python" -c 'import site; print(site.getsitepackages()[0])')/nvidia/cu13/include${CPATH:+:$CPATH}
export CPATH NVCC_APPEND_FLAGS=--compress-mode=size LDFLAGS=-s
for archive in "$scratch"/*.tar.gz; do
  tar -xf "$archive" -C "$scratch"
  source=${archive%.tar.gz}
  # Both name nine architectures and ignore TORCH_CUDA_ARCH_LIST.
  sed -i -E "s/arch=compute_[0-9]+,code=sm_[0-9]+/arch=compute_$1,code=sm_$1/; /\"-lineinfo\",/d" "$source/setup.py"
  "$python" -m pip wheel --no-index "${options[@]}" --wheel-dir "$scratch/wheels" "$source"
done
"$python" -m pip install --no-index --no-deps --upgrade --target "$folder" "$scratch"/wheels/*.whl
mkdir -p dist/upstream
cp "$scratch"/wheels/*.whl dist/upstream
