# `make demo VENV=` skips the install and uses the Python that you already have.
VENV ?= .venv
PYTHON ?= $(or $(if $(VENV),$(shell command -v python$$(cat .python-version))),python3)
PY := $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
BASICS := $(if $(VENV),$(VENV)/.basics)
DEV := $(if $(VENV),$(VENV)/.dev)

.PHONY: demo test gpu-check

demo: $(BASICS)
	$(PY) tools.py download demo
	$(PY) train.py --preset demo
	$(PY) infer.py demo/data/test/cat/synthetic-0.jpg --weights demo/weights/best.pth --attention demo/attention

test: $(DEV)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -m mypy benchmarks
	$(PY) -m pytest -q

gpu-check: $(DEV)
	$(PY) benchmarks/gpu_check.py

$(VENV)/.basics: requirements.txt
	@$(PYTHON) -c "import sys; sys.version_info < (3, 14) and sys.exit('quickvit needs Python 3.14 or later, and this is %d.%d. Name another, as in: make demo PYTHON=python3.14' % sys.version_info[:2])"
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install -r requirements.txt
	touch $@

$(VENV)/.dev: $(VENV)/.basics pyproject.toml
	$(PY) -m pip install -e ".[dev]"
	touch $@
