PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
VLLM ?= 0.36.0
VLLM_VENV := $(abspath .venv-vllm-$(VLLM))
VLLM_TESTS ?= tests/vllm
VLLMS_OWN_TESTS ?= test_functionalization.py test_scatter_split_replace.py \
	test_qk_norm_rope_fusion.py::test_qk_norm_rope_fusion_with_heterogeneous_draft_model

# The tests start many processes, and without bytecode each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-vllm lint suite baseline install clean

demo: install  ## verify every shipped pass on every shipped model, then catch a real fault
	$(BIN)/vkpass verify -j 2
	@$(BIN)/python tools/demo.py

test: install
	$(BIN)/pytest -n 2 --dist worksteal

test-vllm: $(VLLM_VENV)/.installed  ## our tests of vLLM, then a slice of its own
	$(VLLM_VENV)/bin/pytest -n 2 --dist worksteal --vkpass-vllm $(VLLM_TESTS)
	cd $(VLLM_VENV)/source && ../bin/pytest --vkpass-vllm --noconftest \
		$(addprefix tests/compile/passes/,$(VLLMS_OWN_TESTS))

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

# vLLM pins its own torch. Its tests are only in its source distribution.
$(VLLM_VENV)/.installed: pyproject.toml | $(VENV)/.installed
	$(PYTHON) -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) vllm==$(VLLM) pytest pytest-xdist --editable .
	mkdir -p $(@D)/source
	$(BIN)/unearth vllm==$(VLLM) --no-binary --download $(@D) >/dev/null
	tar -xzf $(@D)/vllm-$(VLLM).tar.gz -C $(@D)/source --strip-components 1 vllm-$(VLLM)/tests
	touch $@

clean:
	rm -rf $(VENV) .venv-vllm-* build dist *.egg-info
