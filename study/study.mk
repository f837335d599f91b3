# The study that README.md in this folder plans, run by `make study`. A job that is stopped resumes.

# Jobs run side by side, each on one core.
export OMP_NUM_THREADS ?= 1

OUT := out/study
MODEL := ibm-granite/granite-4.0-350m
# More flags for every cipr-train and every cipr-eval run.
TRAIN :=
EVAL :=

SEEDS := 0 1
TESTED := untrained_seed0 adapter_seed0 standard_seed0 $(foreach arm,multi control cipr,$(SEEDS:%=$(arm)_seed%))
CHECKS := rotbench abstaining
CHECKED := untrained_seed0 $(addsuffix _seed$(lastword $(SEEDS)),multi cipr)
RUNS := $(TESTED:%=test/%) $(foreach check,$(CHECKS),$(CHECKED:%=$(check)/%))

# For `validation`. A setting is named after its method, and any learning rate or weight that is not the default.
TRIED := multi control cipr
TUNING := $(foreach part,validation validation-abstaining,$(patsubst %,$(part)/%_seed0,untrained $(TRIED)))

comma := ,
define newline


endef
setting = $(patsubst $1%,%,$(filter $1%,$(subst _, ,$*)))
trained = $(if $(filter untrained% adapter%,$1),,$(OUT)/models/$1/cipr.json)
evaluate = cipr-eval run $(OUT)/data/$1 --model $(or $(^D),$(MODEL)) --out $(@D) \
	$(if $(filter adapter%,$*),--names canonical) --precision fp32 --batch-size 64 --max-new-tokens 160 $2 $(EVAL)
pooled = $1=$(subst $() ,$(comma),$(patsubst %,$(OUT)/test/%,$(filter $1_%,$(TESTED))))

.PHONY: all validation keep
.SECONDARY:
# A run that diverges or loses its answers still writes its target, which must not count as done.
.DELETE_ON_ERROR:
.SECONDEXPANSION:

all: $(RUNS:%=$(OUT)/%/summary.json)
	cipr-eval compare $(foreach arm,untrained adapter standard multi control cipr,$(call pooled,$(arm))) \
		--markdown --chart $(OUT)/study.svg
	cipr-eval compare $(call pooled,multi) $(call pooled,cipr)
	cipr-eval compare $(call pooled,control) $(call pooled,cipr)
	$(foreach check,$(CHECKS),cipr-eval compare $(CHECKED:%=$(OUT)/$(check)/%)$(newline))

validation: $(TUNING:%=$(OUT)/%/summary.json)
	cipr-eval compare $(filter $(OUT)/validation/%,$(^D))
	cipr-eval compare $(filter-out $(OUT)/validation/%,$(^D))

# Puts the finished runs, as far as a comparison needs them, where docs/generate.py reads them.
keep:
	for run in $(patsubst $(OUT)/%/summary.json,%,$(wildcard $(RUNS:%=$(OUT)/%/summary.json))); do \
		mkdir -p study/results/$$run && cp $(OUT)/$$run/results.parquet $(OUT)/$$run/run.json study/results/$$run; \
	done

$(OUT)/data/bfcl/build.json: study/steps.py study/paraphrases.json
$(OUT)/data/%/build.json: study/%.yaml
	cipr-data fetch $(if $(filter rotbench,$*),rotbench,bfcl)
	cipr-data build $< --out $(@D)

# `standard` learns from the unperturbed side of a held-out perturbation, which has the real names.
$(OUT)/models/%/cipr.json: | $(OUT)/data/bfcl/build.json
	cipr-train study/recipe.yaml --data $(OUT)/data/bfcl --model $(MODEL) --out $(@D) --seed $(call setting,seed) \
		--method $(firstword $(subst _, ,$*)) $(if $(filter standard%,$*),--perturbation typos) \
		$(addprefix --learning-rate ,$(call setting,lr)) $(addprefix --rescoring-weight ,$(call setting,w)) $(TRAIN)

$(OUT)/validation/%/summary.json: $$(call trained,$$*) | $(OUT)/data/bfcl/build.json
	$(call evaluate,bfcl,--split validation --perturbation held-out --rotate 2)

$(OUT)/validation-abstaining/%/summary.json: $$(call trained,$$*) | $(OUT)/data/abstaining/build.json
	$(call evaluate,abstaining,--split validation --limit 50)

$(OUT)/test/%/summary.json: $$(call trained,$$*) | $(OUT)/data/bfcl/build.json
	$(call evaluate,bfcl,--split test --perturbation held-out --rotate 2)

# Its prompts are long, and a larger batch of them may not fit in memory.
$(OUT)/rotbench/%/summary.json: $$(call trained,$$*) | $(OUT)/data/rotbench/build.json
	$(call evaluate,rotbench,--perturbation union --limit 40 --batch-size 16)

$(OUT)/abstaining/%/summary.json: $$(call trained,$$*) | $(OUT)/data/abstaining/build.json
	$(call evaluate,abstaining,--split test --limit 50)
