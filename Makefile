PYTHON ?= python3
BIN := .venv/bin
# pip compiles nothing, so Python must keep what it compiles: tests start many processes.
unexport PYTHONDONTWRITEBYTECODE
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
HAS_JAVA := $(BIN)/python -c 'from timeloom.pipeline.spark.session.java import java_home; java_home()' 2>/dev/null
QUICK := $(BIN)/pytest --quiet -rfE --quick -m 'not spark and not browser'

.PHONY: demo quick quick-rl quick-rest test test-spark test-end-to-end test-rest test-slow test-sparks lint install java docs bench bench-production check-airflow

demo: install java
	$(BIN)/timeloom run cartpole --output out/cartpole --overwrite

# Lint, and the tests that need no Spark, training or browser. tests/conftest.py has the rule.
quick: install
	OMP_NUM_THREADS=1 $(MAKE) --jobs 3 lint quick-rl quick-rest

quick-rl: install
	$(QUICK) tests/rl

quick-rest: install
	$(QUICK) --ignore tests/rl

# The parts run side by side, which keeps two cores busy to the end.
test: install java
	OMP_NUM_THREADS=1 $(MAKE) --jobs 4 lint test-spark test-end-to-end test-rest

test-spark: install java
	$(BIN)/pytest --quiet -m 'spark and not end_to_end and not slow'

test-end-to-end: install java .venv-platform/installed
	$(BIN)/pytest --quiet -m 'end_to_end and not slow'

test-rest: install
	$(BIN)/pytest --quiet -m 'not spark'

# Long learning runs, and tests that start a cluster or a JVM of their own for one case.
test-slow: install java
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet -m slow

# The Spark tests on earlier releases. Run again, it skips what has passed on the same code.
# `oldest` has the oldest libraries too, and so leaves out what collects, trains or reads lakes.
OLDEST_LIBRARIES := numpy==1.23.5 pandas==1.5.3 pyarrow==14.0.1 scipy==1.11.1
PACKAGES_oldest := pyspark==3.5.0 $(OLDEST_LIBRARIES)
PACKAGES_3.5 := pyspark==3.5.10
PACKAGES_4.0 := pyspark==4.0.1
TESTS_oldest := tests/pipeline/spark --ignore tests/pipeline/spark/test_collected.py
CODE = $(shell git ls-files --cached --others --exclude-standard -z | xargs -0 cat 2>/dev/null | cksum | cut -d' ' -f1)

test-sparks:
	$(MAKE) --keep-going test-on-oldest test-on-3.5 test-on-4.0

test-on-%: java .venv-spark-%/installed
	.venv-spark-$*/bin/python -m pytest --quiet -m spark --passed .venv-spark-$*/passed-$(CODE) $(TESTS_$*)

# These packages before those of .venv, whose torch it shares.
.PRECIOUS: .venv-spark-%/installed
.venv-spark-%/installed: .venv/installed
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --quiet --no-compile $(PACKAGES_$*)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	    > $$(echo $(@D)/lib/*/site-packages)/shared.pth
	touch $@

# For tests/test_platform.py: the oldest libraries, and a Spark that pip does not know of.
.venv-platform/installed:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(OLDEST_LIBRARIES)
	$(@D)/bin/pip install --quiet --no-compile --no-deps --target $(@D)/spark $(firstword $(PACKAGES_oldest))
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.namespace $(BIN)/lint-imports

install: .venv/installed .namespace

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Timeloom needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

# mypy, import-linter and editors do not follow the editable install, so they get the namespace as a folder.
.namespace:
	mkdir -p $@/timeloom
	for package in pipeline rl jobs; do ln -s ../../$$package $@/timeloom/$$package; done

java: install
ifeq ($(CONDA),)
	@$(HAS_JAVA) || { echo 'Spark needs Java 17 or later: install OpenJDK 17 (such as the package openjdk-17-jre-headless), then run this again.' >&2; exit 1; }
else
	@$(HAS_JAVA) || '$(CONDA)' create --yes --quiet --prefix '$(CURDIR)/.jdk' --override-channels --channel conda-forge openjdk=17
endif

# Rewrites the manual's reference and the public packages' stubs from the settings classes and the schema.
docs: install
	$(BIN)/python docs/reference/generate.py
	$(BIN)/python docs/reference/stubs.py

# Each stage beside its peer. BENCH takes options: make bench BENCH='--only train --json'.
bench: install java .venv-d3rlpy/installed
	@$(BIN)/python benchmarks/speed.py $(BENCH)

# The verdict and the default learner against known truth: make bench-production BENCH='--work out/production'.
bench-production: install java .venv-d3rlpy/installed
	@$(BIN)/python benchmarks/production.py $(BENCH)

# Loads the manual's Airflow example with Airflow, which pins too much to share an environment.
AIRFLOW_VENV ?= out/venv-airflow
check-airflow:
	$(PYTHON) -m venv $(AIRFLOW_VENV)
	$(AIRFLOW_VENV)/bin/pip install --quiet --no-compile apache-airflow==3.3.2
	$(AIRFLOW_VENV)/bin/python benchmarks/airflow_example.py

# d3rlpy pins another Gymnasium. It gets the same torch and NumPy as Timeloom.
.venv-d3rlpy/installed: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile d3rlpy==2.8.1 $$(grep -E '^(torch|numpy)==' $<)
	touch $@
