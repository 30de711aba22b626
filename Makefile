# Every target sets up what it needs. All that has to be there is make and some python3.
UV := $(or $(shell command -v uv 2>/dev/null),$(CURDIR)/.tools/bin/uv)
export UV
CURRENT_PYTHON ?= 3.12
PYTEST := -m pytest -q
TWO_AT_ONCE := -n 2 --dist worksteal
# Where Reverb can be installed, its tests must run, not skip.
REVERB := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),REPERTORY_REQUIRE_REVERB=1)

.PHONY: demo setup lint docs test test-ci test-all constraints

demo: setup
	.venv/bin/repertory train dqn CartPole-v1 --actors 2 --stop-at-return 475 --eval-episodes 20 --eval-every 2500

setup: .venv/.ready

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: setup
	.venv/bin/mkdocs build --strict

# Runs the tests that the marker expression $(1) selects: most on the current Python, and Reverb's on 3.10.
define run_tests
	sh scripts/isolated .venv-current/bin/python $(PYTEST) $(TWO_AT_ONCE) -m "($(1)) and not reverb"
	$(REVERB) sh scripts/isolated .venv/bin/python $(PYTEST) $(TWO_AT_ONCE) -m "($(1)) and (reverb or oldest)"
endef

test: setup .venv-current/.ready
	$(call run_tests,not slow)

# The slow tests that CI runs too.
test-ci: setup .venv-current/.ready
	$(call run_tests,ci)

test-all: lint docs .venv-current/.ready
	$(call run_tests,(not timing or reverb) and not installs)
	sh scripts/isolated .venv-current/bin/python $(PYTEST) -m "timing and not reverb"
	$(REVERB) .venv/bin/python $(PYTEST) $(TWO_AT_ONCE) -m installs

# Two sets, since one resolution for all Pythons would hold every one of them to 3.10's JAX.
PINS = "$(UV)" pip compile pyproject.toml --python-platform x86_64-manylinux_2_28 --no-header --no-annotate --quiet
constraints: | uv
	old=$$($(PINS) --extra dev --python-version 3.10) && \
	new=$$($(PINS) --extra test --python-version $(CURRENT_PYTHON) --no-emit-package tfp-nightly) && \
	{ echo "$$old" | sed 's/$$/; python_version == "3.10"/'; \
	  echo "$$new" | sed 's/$$/; python_version == "$(CURRENT_PYTHON)"/'; } > constraints.txt

.venv/.ready: pyproject.toml constraints.txt | uv
	sh scripts/make-venv 3.10 .venv
	"$(UV)" pip install --python .venv/bin/python --compile-bytecode -c constraints.txt -e ".[dev]"
	touch $@

.venv-current/.ready: pyproject.toml constraints.txt | uv
	sh scripts/make-venv $(CURRENT_PYTHON) .venv-current
	"$(UV)" pip install --python .venv-current/bin/python --compile-bytecode -c constraints.txt -e ".[test]"
	touch $@

# From /, because in here pyenv obeys .python-version, and may have no 3.10 to offer.
.PHONY: uv
uv:
	@test -x "$(UV)" || { cd / && { \
		{ python3 -m venv "$(CURDIR)/.tools" && "$(CURDIR)/.tools/bin/pip" install --quiet uv; } || \
		python3 -m pip install --quiet --upgrade --target "$(CURDIR)/.tools" uv; }; } || \
		{ echo "Could not install uv. Install it, or python3's venv or pip module, and try again." >&2; exit 1; }
