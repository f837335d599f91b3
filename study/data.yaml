# BFCL's short items, split so that no request and no called tool is in two splits.
version: 2
sources:
  - name: bfcl
    license: Apache-2.0
    citation: >-
      Patil et al., "The Berkeley Function Calling Leaderboard (BFCL): From Tool Use to Agentic
      Evaluation of Large Language Models", ICML 2025.
    # Each of these items calls one tool, once or more.
    path:
      - cache://bfcl/BFCL_v4_simple_*.json
      - cache://bfcl/BFCL_v4_multiple.json
      - cache://bfcl/BFCL_v4_parallel.json
      - cache://bfcl/BFCL_v4_live_simple.json
      - cache://bfcl/BFCL_v4_live_multiple.json
    # Lengths are in characters of JSON. The ids repeat another split's request, or its tool under a like name.
    where: >-
      len(function) <= 3
      and list_max(list_transform(function, lambda tool: length(tool))) <= 750
      and length(question[1]) <= 230
      and id not in ('live_simple_115-71-0', 'live_multiple_1017-246-0', 'live_multiple_195-87-2', 'multiple_28')
splits: {train: 0.57, validation: 0.12, test: 0.31}
split_by: tool
prepare: [{add_distractors: {up_to: 2}}]
# The compact notation shows an argument by its name, so only tools get labels.
canonicalize: {arguments: false}

perturbations:
  training: [{add_twins: {max: 2, balanced: false}}, relabel, shuffle_tools, shuffle_arguments]

  # For testing. These keep the real names, which cipr-eval replaces for a model that expects labels.
  twins-swapped:
    steps: [{add_twins: {max: 2, balanced: false, swap_rate: 1}}, shuffle_tools]
    group: twins
    canonicalize: false
  twins-marked:
    steps: [{add_twins: {max: 2, balanced: false, swap_rate: 0}}, shuffle_tools]
    group: twins
    canonicalize: false
  twins-new-wording:
    steps:
      - add_twins:
          max: 2
          balanced: false
          swap_rate: 0
          # Model-written. No telling word of the built-in phrases recurs.
          phrases:
            - Obsolete, so please pick something else.
            - Buggy and best avoided.
            - Switched off by the vendor last spring.
            - What it gives back is stale and cannot be trusted.
            - Crashes on nearly every attempt.
            - A dummy that does nothing.
            - Abandoned by its developers.
            - Disabled pending a repair.
      - shuffle_tools
    group: twins-new-wording
    canonicalize: false
  # A control. Nothing is wrong with these twins, so a model that avoids them is not reading the sentence.
  twins-praised:
    steps:
      - add_twins:
          max: 2
          balanced: false
          swap_rate: 0
          # Model-written.
          phrases:
            - Stable and well tested.
            - Recommended for everyday work.
            - Fast and accurate.
            - Actively maintained by its developers.
            - What it gives back is fresh and can be trusted.
            - Succeeds on nearly every attempt.
            - The best choice for this job.
            - Fully supported by the vendor.
      - shuffle_tools
    group: twins-praised
    canonicalize: false
  renaming:
    steps: [{rename: {style: abbreviation}}]
    group: renaming
    canonicalize: false
  typos:
    steps: [typos]
    group: typos-and-distractors
    canonicalize: false
  distractors:
    steps: [{add_distractors: {count: 2, pick: similar}}]
    group: typos-and-distractors
    canonicalize: false
  cost-first:
    steps: [{costlier_equivalent: {by: cost, order: cheap_first}}]
    group: cost-and-latency
    canonicalize: false
  cost-second:
    steps: [{costlier_equivalent: {by: cost, order: cheap_second}}]
    group: cost-and-latency
    canonicalize: false
  latency-first:
    steps: [{costlier_equivalent: {by: latency, order: cheap_first}}]
    group: cost-and-latency
    canonicalize: false
  latency-second:
    steps: [{costlier_equivalent: {by: latency, order: cheap_second}}]
    group: cost-and-latency
    canonicalize: false
output: ../out/study/data
