#!/usr/bin/env bash
# Runs mypy and import-linter on the package as it is installed. Neither tool can tell that
# passes/ and models/ are subpackages of vkpass, so they check a copy that has both inside it.
# Arguments go to mypy.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD

rm -rf build/lint
mkdir -p build/lint
cp -Rp vkpass pyproject.toml build/lint/
cp -Rp passes models build/lint/vkpass/
cd build/lint

lint-imports --no-cache
mypy --cache-dir "$root/.mypy_cache" "$@"
