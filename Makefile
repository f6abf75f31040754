# Every target sets up what it needs: Python 3.11 or later and make are enough.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests spend much of their time waiting for other processes, so run more than one per core.
TEST_PROCESSES ?= 4
NEWEST_PYTHON ?= 3.14
WITH_LARGE = -m 'large or not (slow or network or inference or chaos or torch or slurm)'

.PHONY: setup test test-slow test-install test-inference test-torch test-slurm test-pgbouncer test-pgbouncer-short test-oldest test-newest test-rest freeze model test-chaos chaos chaos-fleet recovery reference lint format run bench

setup: $(VENV)/.dev

test: $(VENV)/.test
	$(BIN)/python -m pytest -n $(TEST_PROCESSES) --dist worksteal $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n $(TEST_PROCESSES) --dist worksteal -m slow $(ARGS)

# Behind PgBouncer in transaction mode.
test-pgbouncer: $(VENV)/.dev
	$(BIN)/python -m pytest -n $(TEST_PROCESSES) --dist worksteal --pgbouncer $(WITH_LARGE) $(PART) $(ARGS)

# A part of each feature, for CI.
test-pgbouncer-short: PART = $(addprefix tests/, \
	client/test_jobs.py client/test_leases.py client/test_permits.py client/test_transactions.py \
	worker/test_outcomes.py worker/test_tasks.py steps/test_effects.py steps/test_receipts.py \
	steps/test_steps.py trees/test_handlers.py protocol/test_demand.py protocol/test_jobs.py \
	remote/test_client.py residency/test_inference_gateway.py fleet/test_runner.py testing)
test-pgbouncer-short: test-pgbouncer

# The tests that lean most on Python's own workings and on each dependency.
DEPENDENT = $(addprefix tests/, \
	values service cli/test_commands.py client/test_asyncio.py client/test_transactions.py \
	db/test_embedded.py db/test_upgrade.py fleet/test_config.py monitoring/test_metrics.py \
	monitoring/test_pages.py monitoring/test_tracing.py remote/test_client.py remote/test_routes.py \
	residency/test_inference_gateway.py steps/test_steps.py trees/test_handlers.py \
	worker/test_children.py worker/test_django.py worker/test_garbage.py worker/test_groups.py \
	worker/test_overruns.py worker/test_tasks.py)
test-oldest: PART = $(DEPENDENT)
# Django 6 needs a newer Python than the other targets may have, so its slow tests run here too.
test-newest: PART = $(DEPENDENT) $(wildcard tests/django)
test-newest: MARKS = -m '(django or not slow) and not network and not inference and not chaos and not torch and not slurm'
test-oldest test-newest: test-%: $(VENV)/%/.ready
	$(VENV)/$*/bin/python -m pytest -n $(TEST_PROCESSES) --dist worksteal $(MARKS) $(PART) $(ARGS)

# With test-oldest, what CI runs on the oldest PostgreSQL. What this leaves out reaches no SQL,
# or only what the others run too.
LEFT_OUT = $(addprefix tests/, client worker fleet cli django docs remote testing chaos/test_checker.py \
	kernel/test_mutations.py test_layout.py test_sql_layout.py)
test-rest: $(VENV)/.test
	$(BIN)/python -m pytest -n $(TEST_PROCESSES) --dist worksteal \
		$(addprefix --ignore=, $(DEPENDENT) $(LEFT_OUT)) $(ARGS)

# Each of our dependencies at its floor. The tests' own are free.
$(VENV)/oldest/.ready: $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip compile --quiet --python $(@D) --resolution lowest-direct pyproject.toml >$(@D)/floors.txt
	$(BIN)/uv pip install --quiet --python $(@D) --constraints $(@D)/floors.txt --editable '.[test]' django
	touch $@

$(VENV)/newest/.ready: $(VENV)/.dev
	$(BIN)/python -P coordinator/db/embedded/conda.py $(abspath $(VENV))/python $(NEWEST_PYTHON) python
	$(BIN)/uv venv --quiet --clear --python $(VENV)/python/bin/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable '.[test]' django
	touch $@

# Records this version's public surface and a database of it, to which later versions are held.
freeze: $(VENV)/.dev
	COORDINATOR_POSTGRES_BIN="$${COORDINATOR_POSTGRES_BIN:-/usr/lib/postgresql/15/bin}" \
		$(BIN)/python -m tests.promises.frozen

# The tests that download: installs from a wheel and a git URL, and PostgreSQL from conda-forge.
test-install: $(VENV)/.dev
	$(BIN)/python -m pytest -m network $(ARGS)

# Real Ollama and llama-server from conda-forge, with a small model from Hugging Face.
test-inference: $(VENV)/.dev
	$(BIN)/python tests/support/inference_setup.py
	$(BIN)/python -m pytest -m inference tests/residency $(ARGS)

# A real torch.distributed gang on the CPU. PyTorch has an environment of its own.
TORCH_VENV ?= $(VENV)/torch
test-torch: $(VENV)/.test $(TORCH_VENV)/.ready
	TORCH_BIN=$(abspath $(TORCH_VENV))/bin $(BIN)/python -m pytest -m torch tests/cli/test_torch.py $(ARGS)

$(TORCH_VENV)/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0
	touch $@

# The example's provisioner on a real Slurm of one node. As root, with Debian's slurmctld, slurmd and munge.
test-slurm: $(VENV)/.test
	$(BIN)/python -m pytest -m slurm tests/fleet/test_slurm.py $(ARGS)

# Writes the SQL reference and the list of views from the schema's comments.
reference: $(VENV)/.dev
	WRITE_REFERENCE=1 $(BIN)/python -m pytest -q tests/docs/test_reference.py -k current

# The kernel against its reference model, at length. The same SEED makes the same calls again.
RUNS ?= 10
model: $(VENV)/.dev
	@seed=$(or $(SEED),$$(od -An -N3 -tu4 /dev/urandom | tr -d ' ')); echo "seed $$seed"; \
	MODEL_SEED=$$seed MODEL_RUNS=$(RUNS) $(BIN)/python -m pytest -n $(TEST_PROCESSES) --dist worksteal \
		-m 'slow or not slow' --timeout 0 $(addprefix tests/kernel/test_,model.py lab.py batches.py) $(ARGS) \
		|| { echo "Again: make model SEED=$$seed RUNS=$(RUNS)"; exit 1; }

# A short seeded run of the fault harness, four in which its checker must fail, and one of the fleet.
test-chaos: $(VENV)/.dev
	$(BIN)/python -m pytest -m chaos tests/chaos $(ARGS)

chaos: $(VENV)/.dev
	$(BIN)/python -m tests.chaos $(ARGS)

chaos-fleet: $(VENV)/.dev
	$(BIN)/python -m tests.chaos.fleet $(ARGS)

recovery: $(VENV)/.dev
	$(BIN)/python -m tests.chaos.recovery $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

run: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python examples/compress_stdlib.py $(ARGS)

bench: $(VENV)/.bench $(VENV)/litellm/.ready benchmarks/node_modules
	$(BIN)/python -m benchmarks $(ARGS)

# LiteLLM pins packages that we need too.
$(VENV)/litellm/.ready: | $(BIN)/pip
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'litellm[proxy]==1.108.22'
	touch $@

# Graphile Worker, one of the peers, needs Node.
benchmarks/node_modules: benchmarks/package.json | $(VENV)/.bench
	$(BIN)/python -P coordinator/db/embedded/conda.py $(abspath $(VENV))/node 22 nodejs
	cd benchmarks && PATH="$(abspath $(VENV))/node/bin:$$PATH" npm install --no-package-lock --silent
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# `dev` includes `test`.
$(VENV)/.test $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@ $(if $(filter dev,$*),$(VENV)/.test)
