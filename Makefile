# PYTHON=/path/to/python overrides the version in .python-version.
BIN := .venv/bin
GPU_TESTS := tests/models tests/parity

.PHONY: demo test test-slow gpu lint docs reference FORCE

demo: .venv/installed
	$(BIN)/python -m ocd.main --config=configs/demo.py $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow

gpu: .venv/installed-dev
	$(BIN)/pip install --editable '.[cuda,dev]'
	OCD_TEST_PLATFORM=cuda JAX_DEFAULT_MATMUL_PRECISION=highest $(BIN)/pytest $(GPU_TESTS)
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

reference: .venv/installed-dev
	$(BIN)/python -m scripts.generate_reference

# Checked on every run. The file changes only when the script replaces .venv.
.venv/pyvenv.cfg: FORCE
	@sh scripts/create_venv.sh $(PYTHON)

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --editable '.[dev]'
	touch $@ .venv/installed
