# Every target does its own set-up.
PYTHON ?= python3
BIN := .venv/bin
# Many tests mostly wait, so this pays even on two cores.
WORKERS := -n 4 --dist worksteal
CLUSTER_PACKAGES := slurmctld slurmd slurm-client munge openmpi-bin mpich iproute2 nftables procps

.PHONY: demo test test-all test-gpu test-launchers quick lint bench versions cluster-packages

demo: .venv/.dev
	$(BIN)/python -c 'import torch; exit(torch.accelerator.device_count() < 2)' || export RANKWISE_DEVICE=cpu; \
	$(BIN)/rankwise run -n 2 examples/train_digits.py

test: .venv/.dev cluster-packages
	$(BIN)/pytest $(WORKERS) -m 'not thorough'

test-all: .venv/.dev cluster-packages
	$(BIN)/pytest $(WORKERS)

# It installs nothing: PYTHON must have torch, pytest and our dependencies.
test-gpu:
	$(PYTHON) tests/support/gpu_proof.py $(OPTIONS)

# Real jobs under launchers that are too large for CI. It needs micromamba.
test-launchers: .venv/.dev cluster-packages $(addprefix .venv-launchers/,openmpi5 intel mvapich deepspeed lightning)
	$(BIN)/pytest tests/cluster/other_launchers.py

quick: .venv/.dev
	$(BIN)/pytest $(WORKERS) -m 'not cluster and not slow and not thorough'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev .venv/.bench
	$(BIN)/python -m benchmarks

# The suite on the oldest Python and torch that we declare, and on the newest, as the CUDA build that pip gives users.
# It needs micromamba.
versions: .venv-oldest/.test .venv-newest/.test cluster-packages
	.venv-oldest/bin/pytest $(WORKERS) -m 'not thorough'
	.venv-newest/bin/pytest $(WORKERS) -m 'not thorough'

.venv-oldest/.test: VERSIONS := python=3.10 pytorch-cpu=2.6
.venv-newest/.test: VERSIONS := python=3.14
.venv-oldest/.test .venv-newest/.test: pyproject.toml
	test -x $(@D)/bin/pip || micromamba create --yes --quiet --prefix ./$(@D) --channel conda-forge $(VERSIONS) pip uv
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python -e '.[test]'
	touch $@

# torch comes first and alone, or the package's range would select the newest release.
.venv/.torch:
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml .venv/.torch
	$(BIN)/pip install --quiet -e '.[$*]'
	touch $@

# The tests start their own daemons, so a policy that forbids services stands in during the installation.
cluster-packages:
	@set -e; \
	[ "$$(id -u)" = 0 ] && [ -e /etc/debian_version ] || exit 0; \
	installed=$$(dpkg-query -W -f '$${Status}\n' $(CLUSTER_PACKAGES) 2>/dev/null | grep -c 'ok installed' || :); \
	[ "$$installed" -lt $(words $(CLUSTER_PACKAGES)) ] || exit 0; \
	policy=/usr/sbin/policy-rc.d; \
	if [ ! -e $$policy ]; then \
		trap 'rm -f $$policy' EXIT; trap 'exit 1' HUP INT TERM; \
		printf '#!/bin/sh\nexit 101\n' >$$policy; chmod +x $$policy; \
	fi; \
	apt-get update -qq; \
	DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(CLUSTER_PACKAGES)

# Each MPI has an environment of its own, as they all install mpiexec.
.venv-launchers/openmpi5: PACKAGE := openmpi=5
.venv-launchers/intel: PACKAGE := impi_rt
.venv-launchers/mvapich: PACKAGE := mvapich
.venv-launchers/openmpi5 .venv-launchers/intel .venv-launchers/mvapich:
	micromamba create --yes --quiet --prefix ./$@ --channel conda-forge $(PACKAGE)

.venv-launchers/deepspeed: | .venv/.dev
	$(BIN)/pip install --quiet --target $@.part --no-deps deepspeed einops hjson msgpack ninja py-cpuinfo
	$(BIN)/pip install --quiet --target $@.part pydantic
	mv $@.part $@

.venv-launchers/lightning: | .venv/.dev
	$(BIN)/pip install --quiet --target $@.part --no-deps pytorch-lightning
	mv $@.part $@
