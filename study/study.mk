# The robustness study of docs/results.md, run by `make study`. Every command resumes, and asks nothing twice.

# Jobs run side by side, each on one core.
export OMP_NUM_THREADS ?= 1

OUT := out/study
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# More flags for every cipr-train and every cipr-eval run.
TRAIN :=
EVAL :=
# Of the test's runs. bf16 halves their time on a processor that has it, and is very slow on any other.
PRECISION := $(if $(shell grep -s -m 1 avx512_bf16 /proc/cpuinfo),bf16,auto)

# A run is named after its settings: the method, the learning rate, the KL's weight and the seed.
TRIED := $(addsuffix _seed0, \
	multi_lr2e-4 multi_lr4e-4 multi_lr8e-4 multi_lr1.6e-3 \
	cipr_lr2e-4_kl0.03 cipr_lr2e-4_kl0.1 cipr_lr4e-4_kl0.1 cipr_lr8e-4_kl0.1)
# Chosen among those on the validation split.
MULTI := multi_lr8e-4
CIPR := cipr_lr4e-4_kl0.1
STANDARD := standard_lr8e-4
SEEDS := 0 1 2

TESTED := untrained $(STANDARD)_seed0 $(foreach seed,$(SEEDS),$(MULTI)_seed$(seed) $(CIPR)_seed$(seed))
# To save time, only these generate whole calls and meet the control.
ONE_SEED := $(MULTI)_seed1 $(CIPR)_seed1
TRAINED := $(filter-out untrained,$(sort $(TRIED) $(TESTED)))

comma := ,
method = $(firstword $(subst _, ,$1))
setting = $(patsubst $1%,%,$(filter $1%,$(subst _, ,$*)))
model = $(if $(filter untrained,$*),$(MODEL) --notation compact,$(OUT)/models/$*)
evaluate = cipr-eval run $(OUT)/data --model $(model) --out $(OUT)/$@ $(EVAL)
test = $(evaluate) --split test --precision $(PRECISION)
pooled = $(subst $() ,$(comma),$(SEEDS:%=$(OUT)/$1/$2_seed%))
compare = cipr-eval compare untrained=$(OUT)/$1/untrained standard=$(OUT)/$1/$(STANDARD)_seed0 \
	multi=$(call pooled,$1,$(MULTI)) cipr=$(call pooled,$1,$(CIPR)) --against multi --markdown --chart $(OUT)/$1.svg
compare_one_seed = cipr-eval compare $(foreach run,$(ONE_SEED),$(call method,$(run))=$(OUT)/$1/$(run)) \
	--against multi --markdown

STEPS := $(TRAINED:%=train/%) $(TRIED:%=validation/%) \
	$(TESTED:%=twins/%) $(TESTED:%=held-out/%) $(ONE_SEED:%=generated/%) $(ONE_SEED:%=control/%)
.PHONY: all data keep train/untrained $(STEPS)

all: $(STEPS)
	cipr-eval compare $(foreach run,$(TRIED),$(run)=$(OUT)/validation/$(run)) > $(OUT)/validation.txt
	$(call compare_one_seed,generated)
	$(call compare_one_seed,control)
	$(call compare,held-out)
	$(call compare,twins)

data:
	cipr-data fetch bfcl
	cipr-data build study/data.yaml

# Puts the finished runs, as far as a comparison needs them, where docs/generate.py reads them.
keep:
	cd $(OUT) && for results in */*/results.parquet; do \
		run=$${results%/*}; \
		mkdir -p "$(CURDIR)/study/results/$$run" && cp $$results $$run/run.json "$(CURDIR)/study/results/$$run"; \
	done

train/untrained: data

# The unperturbed side of a test config has the original names.
train/standard_%: SIDE := --perturbation twins-marked

$(TRAINED:%=train/%): train/%: data
	cipr-train study/recipe.yaml --model $(MODEL) --out $(OUT)/models/$* --method $(call method,$*) $(SIDE) \
		--learning-rate $(call setting,lr) $(addprefix --rescoring-weight ,$(call setting,kl)) \
		--seed $(call setting,seed) $(TRAIN)

$(TRIED:%=validation/%): validation/%: train/%
	$(evaluate) --mode choice --split validation --perturbation twins

$(TESTED:%=twins/%): twins/%: train/%
	$(test) --mode choice --perturbation twins

$(TESTED:%=held-out/%): held-out/%: train/%
	$(test) --mode choice \
		$(addprefix --perturbation ,twins-new-wording renaming typos-and-distractors cost-and-latency)

$(ONE_SEED:%=control/%): control/%: train/%
	$(test) --mode choice --perturbation twins-praised

$(ONE_SEED:%=generated/%): generated/%: train/%
	$(test) --perturbation twins --max-new-tokens 192 --batch-size 16
