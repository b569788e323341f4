# Every target sets up what it needs, from the pinned versions in requirements/.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2

.PHONY: demo install test test-full lint pins

demo: install
	$(BIN)/pop3d demo --workdir runs/demo

install: $(VENV)/.installed

test: lint
	$(BIN)/pytest -m "not slow" -n $(WORKERS) --dist loadfile

# The slow tests. They download the teachers, and set up two oracles in environments of their own.
test-full: install $(VENV)-torch/.installed $(VENV)-devkit/.installed
	POP3D_TORCH_PYTHON=$(VENV)-torch/bin/python POP3D_DEVKIT_PYTHON=$(VENV)-devkit/bin/python \
		$(BIN)/pytest -m slow -n $(WORKERS) --dist loadfile --durations 5

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Run this after changing dependencies in setup.cfg or requirements/*.in.
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
pins: install
	$(COMPILE) setup.cfg --extra dev -o requirements/dev.txt
	$(COMPILE) requirements/devkit.in -o requirements/devkit.txt

$(VENV)/.installed: setup.cfg requirements/dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint requirements/dev.txt uv
	$(BIN)/uv pip install --quiet --python $(VENV) -r requirements/dev.txt --editable .
	touch $@

$(VENV)-devkit/.installed: requirements/devkit.txt | install
	$(PYTHON) -m venv $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) -r $<
	touch $@

# With pip, whose settings can point to a CPU build of PyTorch.
$(VENV)-torch/.installed: requirements/torch.txt requirements/dev.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile -r $< --constraint requirements/dev.txt
	touch $@
