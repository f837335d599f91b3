# The study that README.md in this folder plans, run by `make study`. A job that is stopped resumes.

# Jobs run side by side, each on one core.
export OMP_NUM_THREADS ?= 1

OUT := out/study
MODEL := ibm-granite/granite-4.0-350m
# More flags for every cipr-train and every cipr-eval run.
TRAIN :=
EVAL :=

# A setting is named after its method, and any learning rate or weight that is not the default.
TRIED := multi control cipr
# Chosen among those on the validation split.
standard := standard
multi := multi
control := control
cipr := cipr
SEEDS := 0 1

TESTED := untrained_seed0 standard_seed0 $(foreach arm,multi control cipr,$(SEEDS:%=$(arm)_seed%))
CHECKS := rotbench abstaining
RUNS := $(patsubst %,validation/%_seed0,untrained $(TRIED)) $(TESTED:%=test/%) \
	$(foreach check,$(CHECKS),$(patsubst %,$(check)/%_seed0,untrained multi cipr))

comma := ,
arm = $(firstword $(subst _, ,$1))
setting = $(patsubst $1%,%,$(filter $1%,$(subst _, ,$*)))
# The folder of a run's model, under its own name or as its arm's chosen setting. The untrained has none.
trained = $(if $(filter untrained%,$1),,$(OUT)/models/$1/cipr.json)
chosen = $(call trained,$(or $($(call arm,$1)),untrained)_$(lastword $(subst _, ,$1)))
evaluate = cipr-eval run $(OUT)/$1 --model $(or $(^D),$(MODEL)) --out $(@D) \
	--precision fp32 --batch-size 32 --max-new-tokens 160 $2 $(EVAL)
pooled = $1=$(subst $() ,$(comma),$(patsubst %,$(OUT)/test/%,$(filter $1_%,$(TESTED))))

.PHONY: all validation keep
.SECONDARY:
.SECONDEXPANSION:

all: $(RUNS:%=$(OUT)/%/summary.json)
	cipr-eval compare $(foreach arm,untrained standard multi control cipr,$(call pooled,$(arm))) \
		--markdown --chart $(OUT)/study.svg

validation: $(patsubst %,$(OUT)/%/summary.json,$(filter validation/%,$(RUNS)))
	cipr-eval compare $(^D)

# Puts the finished runs, as far as a comparison needs them, where docs/generate.py reads them.
keep:
	cd $(OUT) && for summary in $$(find * -name summary.json); do \
		run=$${summary%/*}; \
		mkdir -p "$(CURDIR)/study/results/$$run" && \
		cp $$run/results.parquet $$run/run.json "$(CURDIR)/study/results/$$run"; \
	done

$(OUT)/data/%/build.json: study/%.yaml
	cipr-data fetch $(if $(filter rotbench,$*),rotbench,bfcl)
	cipr-data build $< --out $(@D)

# `standard` learns from the unperturbed side of a held-out perturbation, which has the real names.
$(OUT)/models/%/cipr.json: | $(OUT)/data/bfcl/build.json
	cipr-train study/recipe.yaml --data $(OUT)/data/bfcl --model $(MODEL) --out $(@D) --seed $(call setting,seed) \
		--method $(call arm,$*) $(if $(filter standard%,$*),--perturbation typos) \
		$(addprefix --learning-rate ,$(call setting,lr)) $(addprefix --rescoring-weight ,$(call setting,w)) $(TRAIN)

$(OUT)/validation/%/summary.json: $$(call trained,$$*) | $(OUT)/data/bfcl/build.json
	$(call evaluate,data/bfcl,--split validation --perturbation held-out --rotate 2)

$(OUT)/test/%/summary.json: $$(call chosen,$$*) | $(OUT)/data/bfcl/build.json
	$(call evaluate,data/bfcl,--split test --perturbation held-out --rotate 2)

$(OUT)/rotbench/%/summary.json: $$(call chosen,$$*) | $(OUT)/data/rotbench/build.json
	$(call evaluate,data/rotbench,--perturbation union --limit 40)

$(OUT)/abstaining/%/summary.json: $$(call chosen,$$*) | $(OUT)/data/abstaining/build.json
	$(call evaluate,data/abstaining,--limit 50)
