# cassandra-driver has no build for Python 3.15 yet.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test test-unit test-seed lint bench install lock

# Show a result, with no servers.
demo: install
	$(BIN)/funnelstream demo $(ARGS)

# Starts one Kafka and one Cassandra for the suite, which takes Maven and Java 25, and Java 17 for Cassandra.
# Integration tests mostly wait on the servers, so three run at a time.
test: install
	$(BIN)/python -m compileall -q stream
	$(BIN)/python -m tests.servers $(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

# The tests that need no server and no browser.
test-unit: install
	$(BIN)/pytest --numprocesses auto -m 'not (integration or fault or browser or slow)' $(ARGS)

# The property tests, the parser fuzzer and a fault campaign with another seed: make test-seed SEED=7
test-seed: install
	$(BIN)/pytest --numprocesses auto -m hypothesis --hypothesis-seed $(SEED)
	$(BIN)/python -m tests.fuzzing --seed $(SEED) --iterations 2000
	$(BIN)/python -m tests.faults --seed $(SEED) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# BENCH names a module in benchmarks/, such as variety or latency. For its options: make bench ARGS=--help
BENCH ?= throughput
bench: install
	$(BIN)/python -m benchmarks.$(BENCH) $(ARGS)

install: $(INSTALLED)

# Follows pyproject.toml and keeps the versions already locked. To move them: make lock ARGS=--upgrade
lock: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version $(PYTHON_VERSION) --quiet \
		--custom-compile-command 'make lock' --no-annotate --output-file requirements.lock $(ARGS)

$(INSTALLED): requirements.lock pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements.lock --editable .
	@$(BIN)/python -m pip check || { echo 'requirements.lock does not fit pyproject.toml; run: make lock'; exit 1; }
	@touch $@

$(BIN)/pip:
	@command -v $(PYTHON) >/dev/null || { echo 'Python $(PYTHON_VERSION) is needed; name it, as in: make PYTHON=/path/to/python'; exit 1; }
	$(PYTHON) -m venv .venv
