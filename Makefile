PYTHON ?= python3
BIN := .venv/bin
# Two files at a time, each on one core. In order, as the slowest come first.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
BUILD_INPUTS := pyproject.toml setup.py $(shell find kernels -name '*.h' -o -name '*.hip' -o -name '*.cpp' -o -name '*.py')

.PHONY: chat install uninstall test test-full test-harnesses fuzz sanitize growth check-install cuda-check lint

# make chat ARGS="smollm2-360m --temp 0"
chat: .venv/installed
	$(BIN)/localspec chat $(ARGS)

# Installs or upgrades the command for this user. It has its own environment, as a distribution's Python refuses pip.
PREFIX := $(HOME)/.local
INSTALLED := $(PREFIX)/lib/localspec
install:
	@# venv would keep its links to an earlier Python, and setuptools would pack an earlier build's modules too.
	@rm -rf "$(INSTALLED)"/bin/python* build/lib.*
	$(PYTHON) -m venv "$(INSTALLED)"
	@echo "Installing localspec and compiling its kernels. This takes a few minutes."
	"$(INSTALLED)/bin/python" -m pip install --quiet --disable-pip-version-check .
	mkdir -p "$(PREFIX)/bin"
	ln -sf "$(INSTALLED)/bin/localspec" "$(PREFIX)/bin/"
	@[ "$$(command -v localspec)" -ef "$(PREFIX)/bin/localspec" ] || \
		echo 'To run it by name, put this in the profile of your shell: export PATH="$(PREFIX)/bin:$$PATH"'

# Models, chats and settings stay.
uninstall:
	@! grep -qsF "$(INSTALLED)/" "$${XDG_CONFIG_HOME:-$$HOME/.config}/systemd/user/localspec.service" || \
		"$(INSTALLED)/bin/localspec" service uninstall
	rm -rf "$(INSTALLED)" "$(PREFIX)/bin/localspec"

# make test ARGS="--device hip:0" runs the GPU kernels' tests on a real card.
test: .venv/installed-for-tests
	$(PYTEST) $(ARGS)

# Adds the slow checks of the GPU kernels on the CPU.
test-full: .venv/installed-for-tests
	$(PYTEST) -m 'not harness' $(ARGS)

# Installs six real agent harnesses and two clients, about 2 GB, and runs each against the server.
HARNESSES ?= $(HOME)/.cache/localspec-dev/harnesses
test-harnesses: .venv/installed-for-tests
	PYTHON=$(PYTHON) scripts/get-harnesses "$(HARNESSES)"
	LOCALSPEC_HARNESSES="$(abspath $(HARNESSES))" $(BIN)/pytest -m harness tests/server/test_harnesses.py tests/server/test_clients.py $(ARGS)

# A minute for each parser. make fuzz ARGS="gguf requests --seconds 600"
fuzz: .venv/installed-for-tests
	$(BIN)/pip install --quiet 'atheris>=3'
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

# The CPU kernels under ASan and UBSan. make sanitize ARGS=--instruction-set=avx2
SANITIZED_TESTS := tests/backends --ignore=tests/backends/gpu tests/models/test_layouts.py tests/models/test_strict_loading.py \
	tests/engine/images/test_caching.py \
	tests/fuzz/test_targets.py::test_models_of_odd_shapes_run_or_are_refused
sanitize: .venv/installed-for-tests
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 LOCALSPEC_FUZZ_INPUTS=400 OMP_NUM_THREADS=1 \
	$(BIN)/pytest -p support.sanitized --capture=sys $(SANITIZED_TESTS) $(ARGS)

# Time and memory at a usual size and at ten times that.
growth: .venv/installed-for-tests
	PYTHONPATH=tests $(BIN)/python -m growth

# Installs the last commit from its sdist, its wheel and git, and uses each. make check-install ARGS=wheel
check-install:
	$(PYTHON) scripts/check-install $(ARGS)

# Builds, self-tests and benchmarks on an NVIDIA card, with no network. See docs/r9700.md.
cuda-check:
	scripts/cuda-check

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(filter %.h %.hip %.cpp,$(BUILD_INPUTS))

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing localspec and compiling its kernels. This takes a few minutes, once."
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-for-tests: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing localspec with its test tools and compiling its kernels. This takes a few minutes, once."
	$(BIN)/pip install --quiet --no-compile --editable '.[test,lint]'
	@# On every core, where pip takes one. As pip does, it passes over files that are meant for another Python.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/(tests|transformers/models)/' .venv/lib localspec || true
	touch $@ .venv/installed
