PYTHON ?= python3
BIN := .venv/bin
SCRIPTS := lm_human_preference_details
DATA := data/quickstart
MODELS := models/quickstart
CPU_TORCH := --no-deps torch==2.13.0+cpu

.PHONY: setup test quickstart

setup: .venv/installed

test: setup
	$(BIN)/pytest

# Without an NVIDIA GPU, Linux takes torch's CPU build, which saves several GB, if an index offers it.
.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: run make with PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		$(BIN)/pip install $(CPU_TORCH) 2>/dev/null \
		|| $(BIN)/pip install $(CPU_TORCH) --retries 1 --index-url https://download.pytorch.org/whl/cpu \
		|| echo "No CPU build of torch is on offer; taking the default build."; \
	fi
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
