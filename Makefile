PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
VLLM := 0.35.0
export VLLM_DIR := $(abspath .deps/vllm-$(VLLM))

.PHONY: demo test lint suite baseline install clean

demo: install  ## verify every shipped pass on every shipped model, then catch a real fault
	$(BIN)/vkpass verify -j 2
	@$(BIN)/python tools/demo.py

test: install $(VLLM_DIR)
	$(BIN)/pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" tools/lint_package.sh

suite: install  ## hold the shipped suite to its committed baseline
	$(BIN)/vkpass ci models/suite.toml -j 2 --baseline models/suite-baseline.json

baseline: install
	$(BIN)/vkpass ci models/suite.toml -j 2 --update

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The tests run vLLM's real passes, which need none of its dependencies.
$(VLLM_DIR): | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $@.part vllm==$(VLLM)
	mv $@.part $@

clean:
	rm -rf $(VENV) .deps build dist *.egg-info
