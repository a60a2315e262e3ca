PYTHON ?= python3
VENV ?= .venv
OUTSIDE_VENV ?= .venv-outside
PREFIX ?= $(HOME)/.local
# Some tests only wait, so one worker more than there are cores keeps those busy. Beyond 8, the longest file decides.
WORKERS ?= $(shell nproc | awk '{ print ($$1 < 8 ? $$1 + 1 : 8) }')
BIN := $(VENV)/bin
PACKAGES := cli client conf daemon sched

# Without bytecode, every command of an editable install would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# Debian's Python cannot put pip into a new environment unless python3-venv is installed, but its own pip can.
make_venv = test -x "$(1)/bin/pip" || $(PYTHON) -m venv "$(1)" >/dev/null 2>&1 \
	|| { $(PYTHON) -m venv --without-pip "$(1)" && $(PYTHON) -m pip --python "$(1)/bin/python" install -q pip; } \
	|| { echo "$(PYTHON) has neither venv nor pip; on Debian and Ubuntu, run: apt install python3-venv" >&2; exit 1; }

.PHONY: test test-outside install lint demo atf bench docs clean

# In the order of testpaths, which leaves the short files for the end.
test: $(VENV)/.test
	LC_ALL=C.UTF-8 $(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

# Other people's tools get an environment of their own, so that the other tests cannot come to depend on them.
test-outside:
	$(MAKE) VENV=$(OUTSIDE_VENV) $(OUTSIDE_VENV)/.tools
	LC_ALL=C.UTF-8 $(OUTSIDE_VENV)/bin/pytest -n $(WORKERS) --dist loadfile $(or $(TESTS),testsuite/outside) $(ARGS)

# An environment of its own, since distributions refuse `pip install` outside one, and links to its commands.
install:
	@$(call make_venv,$(PREFIX)/lib/batchyard)
	rm -rf build/lib
	"$(PREFIX)/lib/batchyard/bin/pip" install -q .
	mkdir -p "$(PREFIX)/bin"
	@for command in $$(sed -n 's/ = "batchyard.*:main"$$//p' pyproject.toml); do \
		ln -sfr "$(PREFIX)/lib/batchyard/bin/$$command" "$(PREFIX)/bin/" || exit; done
	@case ":$$PATH:" in *":$(PREFIX)/bin:"*) ;; *) echo 'Installed. Now run: export PATH="$(PREFIX)/bin:$$PATH"';; esac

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
	@$(call make_venv,build/bench)
	build/bench/bin/pip install -q .
	cd testsuite && ../build/bench/bin/python -m bench $(ARGS)

docs: $(VENV)/.test
	$(BIN)/python docs/compatibility.py > docs/reference/compatibility.md

clean:
	rm -rf $(VENV) $(OUTSIDE_VENV) build *.egg-info

# Links take the place of setuptools' import hook, which the checkers cannot follow and which slows every command.
$(VENV)/.%: pyproject.toml | $(VENV)/view
	@$(call make_venv,$(VENV))
	$(BIN)/pip install -q -e '.[$*]'
	@echo "$(abspath $(VENV)/view)" | tee $(VENV)/lib/*/site-packages/__editable__.batchyard-*.pth >/dev/null
	touch $@

# Without bytecode, since the tests import only a small part of these packages.
$(VENV)/.tools: testsuite/outside/requirements.txt $(VENV)/.test
	$(BIN)/pip install -q --no-compile -r $<
	touch $@

$(VENV)/view:
	mkdir -p $@/batchyard
	for package in $(PACKAGES); do ln -sr $$package $@/batchyard/; done
