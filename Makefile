PYTHON ?= python3
VENV ?= .venv
# Some tests only wait, so one worker more than there are cores keeps those busy.
WORKERS ?= $(shell expr $$(nproc) + 1)
BIN := $(VENV)/bin
PACKAGES := cli client conf daemon sched

# Without bytecode, every command of an editable install would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint demo atf bench docs clean

# In the order of testpaths, which leaves the short files for the end.
test: $(VENV)/.test
	$(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=$(VENV)/view $(BIN)/mypy -p batchyard
	$(BIN)/lint-imports

demo: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" sh docs/demo.sh

atf: $(VENV)/.test
	$(BIN)/pytest -c pyproject.toml -p no:cacheprovider $(if $(filter yes,$(CONSTRAIN)),--constrain-devices) $(or $(TESTS),$(error name a file: make atf TESTS=FILE))

# From a real install, since an editable one starts more slowly.
bench:
	$(PYTHON) -m venv build/bench
	build/bench/bin/pip install -q .
	cd testsuite && ../build/bench/bin/python -m bench $(ARGS)

docs: $(VENV)/.test
	$(BIN)/python docs/compatibility.py > docs/compatibility.md

clean:
	rm -rf $(VENV) build *.egg-info

# Links take the place of setuptools' import hook, which the checkers cannot follow and which slows every command.
$(VENV)/.%: pyproject.toml | $(VENV)/view
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[$*]'
	echo "$(abspath $(VENV)/view)" | tee $(VENV)/lib/*/site-packages/__editable__.batchyard-*.pth >/dev/null
	touch $@

$(VENV)/view:
	mkdir -p $@/batchyard
	for package in $(PACKAGES); do ln -sr $$package $@/batchyard/; done
