BIN := .venv/bin
LOCK := requirements-dev.lock
FLOORS := build/floors

.PHONY: demo test run-mypy run-pytest test-floors test-pi lock FORCE

demo: .venv/.device
	@$(BIN)/edgeexit demo

test: .venv/.develop
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(MAKE) --no-print-directory --jobs 2 run-mypy run-pytest

# They run side by side, since mypy takes minutes on one core when it has no cache.
run-mypy:
	$(BIN)/mypy

run-pytest:
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

# Runs the tests that need no `train` extra on Python 3.11, with each device dependency at the
# lower bound that pyproject.toml declares.
test-floors: $(FLOORS)/.installed
	$(FLOORS)/bin/pytest --numprocesses auto --maxprocesses 4 \
		$(addprefix --ignore tests/,bench cascade docs export training)

# Boots provisioned cards in containers, and runs them on an emulated Pi. It needs root, and
# Debian's mmdebstrap, systemd-container and qemu-user-static.
test-pi: .venv/.develop
	$(BIN)/pytest --verbose -o faulthandler_timeout=0 -o python_files='slow_*.py' tests/deploy/pi

# Pins the latest release of every library, for each platform and supported Python.
lock: .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --upgrade uv
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --extra train \
		--extra dev --no-annotate --custom-compile-command 'make lock' -o $(LOCK) pyproject.toml

# The script rewrites pyvenv.cfg only if it replaces the environment, which triggers an install.
.venv/pyvenv.cfg: FORCE
	@sh tools/ensure-venv.sh .venv

$(FLOORS)/pyvenv.cfg: FORCE
	@sh tools/ensure-venv.sh $(FLOORS) 3.11

.venv/.device: pyproject.toml .venv/pyvenv.cfg
	@echo "Installing into .venv. To use edgeexit afterwards, run: . .venv/bin/activate"
	@$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# As constraints, the lock file leaves out the CUDA libraries if a CPU build of torch is installed.
.venv/.develop: pyproject.toml $(LOCK) .venv/pyvenv.cfg
	@echo "Installing torch and the test tools into .venv. This takes some minutes."
	@PIP_BUILD_CONSTRAINT=$(LOCK) \
		$(BIN)/python -m pip install --quiet --constraint $(LOCK) --editable '.[train,dev]'
	@touch $@ .venv/.device

# The device tests use three libraries of the `train` extra to make their inputs and check outputs.
$(FLOORS)/.installed: pyproject.toml $(FLOORS)/pyvenv.cfg
	$(FLOORS)/bin/python tools/print_floors.py > $(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install --quiet -r $(FLOORS)/floors.txt --editable '.[dev]' \
		jinja2 onnx pillow-heif
	@touch $@
