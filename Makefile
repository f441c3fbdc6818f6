# The Python that .python-version names or, where that is missing, the machine's own.
PINNED := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED) -c "" 2>/dev/null && echo $(PINNED) || echo python3)
VENV ?= .venv
MARKED ?= not mock_gpu and not exhaustive
DEMO := work_dirs/demo
PYTEST := pytest -q -n 2 --dist worksteal

.PHONY: demo test quick mock exhaustive lint gpu
demo test quick mock exhaustive lint: export PATH := $(abspath $(VENV))/bin:$(PATH)

demo: $(VENV)/.installed
	rm -rf $(DEMO)
	python -m tools.shapes $(DEMO)/data
	mim train mmdet tools/demo_config.py --work-dir $(DEMO) --cfg-options data_root=$(DEMO)/data
	detr-plugins predict $(DEMO)/data/val --weights $(DEMO)/best.pth --out $(DEMO)/predictions
	detr-plugins evaluate --weights $(DEMO)/best.pth --data $(DEMO)/data --out $(DEMO)/evaluation
	@echo "Look at $(DEMO)/report.html, $(DEMO)/detections.jpg and $(DEMO)/predictions."

test: lint
	$(PYTEST) -m "$(MARKED)"

quick: $(VENV)/.developing
	$(PYTEST) -m "not slow and not mock_gpu"

mock: $(VENV)/.developing
	$(PYTEST) -m mock_gpu

exhaustive: $(VENV)/.developing
	$(PYTEST) -m exhaustive

lint: $(VENV)/.developing
	ruff check .
	ruff format --check .
	mypy
	lint-imports

# In whatever environment it finds, as machines with a GPU often have no network.
gpu: PYTHON = $(firstword $(wildcard $(VENV)/bin/python) python3)
gpu:
	$(PYTHON) tools/benchmark.py --minutes 8.5

# mmengine asks for the OpenCV build that needs display libraries, which servers lack.
$(VENV)/.installed: setup.cfg
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -e ".[standalone]"
	$(VENV)/bin/python -c "import cv2" 2>/dev/null || $(VENV)/bin/python -m pip install --force-reinstall --no-deps opencv-python-headless
	touch $@

$(VENV)/.developing: $(VENV)/.installed
	$(VENV)/bin/python -m pip install -e ".[standalone,export,dev]"
	touch $@
