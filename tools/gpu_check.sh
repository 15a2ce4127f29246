#!/usr/bin/env bash
# Runs the shipped suite and the tests on a GPU, with the torch and Triton that are installed.
# Arguments go to pytest: `-m gpu` runs only the tests that use the GPU.
set -uo pipefail
cd "$(dirname "$0")/.."

python3 - <<'PYTHON' || exit
import sys, torch, triton
if not torch.cuda.is_available():
    sys.exit("no CUDA device")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
PYTHON

# Into a scratch folder, so that the Python environment stays as it is.
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python3 -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$site" . || exit
export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" PATH="$site/bin:$PATH" OMP_NUM_THREADS=1

python3 -m vkpass verify --device cuda -j 4 >"$site/suite.txt" 2>&1 &
suite=$!
python3 -m pytest -n "${JOBS:-auto}" --dist worksteal "$@"
tests=$?
wait "$suite"
verified=$?
cat "$site/suite.txt"
echo "shipped suite: exit $verified; tests: exit $tests"
[ "$verified" = 0 ] && [ "$tests" = 0 ]
