PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test gpu quality speed tables export notebooks site lab
install: .venv/.installed

.venv/.installed: settings.ini setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/webvision run demo

# pytest also runs every notebook and checks that the export is in sync. The tests' networks are too small to
# gain from threads, so two run at a time. They expect a CPU's arithmetic, so any GPU is hidden from them.
test: install
	$(BIN)/ruff check nbs tests setup.py
	$(BIN)/ruff format --check nbs tests setup.py
	$(BIN)/ruff check --select F webvision_nb
	$(BIN)/mypy
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

# The GPU's tests and benchmarks. DATA is a folder with flowers and CIFAR-10N (see docs/filter.md).
BENCH = $(BIN)/papermill nbs/12_benchmarks.ipynb out.ipynb --log-output -p device cuda -p results docs/results/gpu
gpu speed: export MALLOC_TRIM_THRESHOLD_ = 1073741824
gpu speed: export MALLOC_MMAP_THRESHOLD_ = 1073741824
gpu: install
	$(BIN)/pytest tests/test_gpu.py
	$(BENCH) -p data $(DATA)/flowers -p only loader -p images 16384 -p rounds 1
	$(BENCH) -p data $(DATA)/flowers -p only encoding -p images 640 -p rounds 2
	$(BENCH) -p data $(DATA)/flowers -p only training,inference -p rounds 1
	$(BENCH) -p data $(DATA)/cifar10n_worst -p only cifar -p images 22500

# These write the CSV files under docs/results, and `make tables` copies those into the pages.
MEASURE = $(BIN)/papermill nbs/12_benchmarks.ipynb out.ipynb --log-output -p device cpu -p results docs/results
OTHER_SETS = cifar100n_8k food50 cats10 birds50 cifar10n_aggre_10k cifar10n_random1_10k cifar10n_worst_10k \
	small/pair small/scrape small/nested
quality: install
	for name in cifar100n_8k food50 cats10 flickr10 birds50; do \
		$(MEASURE) -p data $(DATA)/$$name -p suite quality,recipe,models || exit; done
	$(MEASURE) -p data $(DATA)/cifar10n_worst_10k -p suite quality,recipe
	$(MEASURE) -p data $(DATA)/food50 -p suite models -p others $(DATA)/flickr10,$(DATA)/dishes20
	for name in cifar10n_random1_10k cifar10n_aggre_10k landmarks small/pair small/scrape small/nested; do \
		$(MEASURE) -p data $(DATA)/$$name -p suite quality || exit; done
	for name in flickr10 cifar100n_8k; do $(MEASURE) -p data $(DATA)/$$name -p suite review || exit; done
	$(MEASURE) -p data $(DATA)/flickr10 -p suite constants -p others "$(foreach name,$(OTHER_SETS),$(DATA)/$(name),)"

speed: install
	$(MEASURE) -p data $(DATA)/flowers -p only loader -p images 8192
	$(MEASURE) -p data $(DATA)/flowers -p only inference,checks -p images 512
	$(MEASURE) -p data $(DATA)/cifar10n_worst_10k -p only cifar
	$(MEASURE) -p data $(DATA)/landmarks -p rounds 1
	$(MEASURE) -p data $(DATA)/flowers -p only encoding -p images 192 -p rounds 1
	for name in cats10 food50 flickr10; do $(MEASURE) -p data $(DATA)/$$name -p only run || exit; done
	$(MEASURE) -p data $(DATA)/flickr10 -p suite review_speed
	$(MEASURE) -p suite scale
	for rows in 20000 200000; do $(MEASURE) -p suite scale -p only filter,cleanlab,copies -p rows $$rows || exit; done

tables: install
	$(BIN)/python tests/doc_tables.py
	$(BIN)/python tests/study_tables.py

# nbdev leaves the modules of deleted notebooks behind, so the old export goes first.
export: install
	find webvision_nb -name '*.py' -delete
	$(BIN)/nbdev-export

# Refresh the outputs that the notebooks are committed with.
notebooks: export
	$(BIN)/python tests/notebook_tools.py
	$(BIN)/nbdev-clean

# Needs Quarto, and runs no notebook: the pages show the stored outputs.
site: install
	$(BIN)/python tests/make_site.py

lab: install
	$(BIN)/jupyter lab nbs

# The studies on real data (docs/studies.md). Each finished arm goes into its table under RESULTS and is not run
# again, so `make studies` can be stopped, and carried on here or elsewhere. The most telling comparisons come first.
.PHONY: studies study-frozen study-tricks-first study-clam-first study-challenge study-tricks study-noisy study-clam study-transfer
RESULTS ?= docs/results
study = $(BIN)/papermill nbs/$(1).ipynb out.ipynb --log-output --no-progress-bar \
	-p data $(or $(DATA),$(error Set DATA to the folder of data sets))/$(2) -p results $(RESULTS)/$(3).csv
studies: study-frozen study-tricks-first study-clam-first study-challenge study-tricks study-noisy study-clam study-transfer

study-tricks-first: install
	$(call study,08_tricks,cifar10,tricks_cifar10) -p arms baseline,warmup,gamma,c,d,cosine
study-tricks: install
	$(call study,08_tricks,cifar10,tricks_cifar10)
study-noisy: install
	$(call study,08_tricks,cifar10n_worst,tricks_cifar10n_worst) -p arms baseline,cosine,smoothing,distillation,mixup
study-transfer: install
	$(call study,09_transfer,cifar10,transfer_bccd_camvid) -p boxes $(DATA)/bccd -p masks $(DATA)/camvid
study-clam-first: install
	$(call study,10_clam,cifar10,clam_cifar10) -p rates 0.17
study-clam: install
	$(call study,10_clam,cifar10,clam_cifar10) -p human $(DATA)/cifar10n_random1
study-frozen: install
	for name in flickr10 cats10 food50 birds50 cifar100n_8k; do \
		$(call study,07_challenge,$$name,frozen_$$name) -p study frozen -p seeds 3 || exit; done
	$(call study,07_challenge,flickr10,frozen_flickr10_scratch) -p study frozen -p seeds 3 \
		-p encoder scratch -p preset demo -p epochs 12
study-challenge: install
	$(call study,07_challenge,flickr10,flickr10_challenge) -p team all -p preset demo -p epochs 12 -p seeds 3
