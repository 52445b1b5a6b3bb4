# Every target first creates .venv with the Python version in .python-version and the packages in constraints.txt.
PYTHON ?= python3
UV ?= $(shell command -v uv || echo .uv/bin/uv)
BIN := .venv/bin
PARALLEL := --numprocesses 2 --dist loadgroup --no-loadscope-reorder
DEMO ?= runs/demo$(if $(TEXT),-text)

.PHONY: install constraints test test-quick test-gpu lint benchmark demo
install: .venv/installed

# Without uv on PATH, install a private copy. uv downloads Python if the required version is absent.
.uv/bin/uv:
	$(PYTHON) -m pip install --quiet --target .uv uv || { $(PYTHON) -m venv .uv && .uv/bin/pip install --quiet uv; }

# Without --compile-bytecode, each process compiles torch again wherever Python may not write its cache.
.venv/installed: pyproject.toml constraints.txt .python-version | $(filter .uv/%,$(UV))
	$(BIN)/python -V 2>/dev/null | grep -qF " $$(cat .python-version)." || $(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q distsyn parsing_workers
	touch $@

constraints: | $(filter .uv/%,$(UV))
	$(UV) pip compile --quiet --upgrade --extra dev --python-version "$$(cat .python-version)" --no-annotate \
		--custom-compile-command 'make constraints' --output-file constraints.txt pyproject.toml

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL)

test-quick: install
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL) -m 'not slow and not cluster'

# Every GPU test and benchmark. They need no network, dataset or Ray.
test-gpu: install
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks --only pretrain finetune bilm trees

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m benchmarks

# TEXT=file replaces the built-in sample text. STANZA=directory replaces the built-in parser with those Stanza models.
# Both are passed to the shell as environment variables, so any file name is safe.
export TEXT STANZA
PARSER = $${STANZA:+"parser.model=$$STANZA"}

demo: install
	$(BIN)/distsyn parse $${TEXT:+"$$TEXT"} --out "$(DEMO)/shards" $(PARSER)
	test -d "$(DEMO)/questions" || $(BIN)/distsyn questions generate "$(DEMO)/shards" --out "$(DEMO)/questions" --distractors any
	$(BIN)/distsyn pretrain pretrain/bert_tiny --ranks 2 --out "$(DEMO)/bert" device=cpu "data.train=$(DEMO)/questions/text"
	$(BIN)/distsyn finetune finetune/completion_demo --ranks 2 --out "$(DEMO)/dse" device=cpu $(PARSER) \
		"embedder.model=$(DEMO)/bert" $(foreach split,train dev test,"data.$(split)=$(DEMO)/questions/$(split).jsonl")
	@echo 'For both runs: $(BIN)/tensorboard --logdir $(DEMO)'
