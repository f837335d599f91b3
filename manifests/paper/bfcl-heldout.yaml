# The evaluation of Tajdini, Kaur and Qi on BFCL's 2,501 items. First run: cipr-data fetch bfcl
version: 2
sources:
  - name: bfcl
    license: Apache-2.0
    citation: >-
      Patil et al., "The Berkeley Function Calling Leaderboard (BFCL): From Tool Use to Agentic
      Evaluation of Large Language Models", ICML 2025.
    path:
      - cache://bfcl/BFCL_v4_simple_*.json
      - cache://bfcl/BFCL_v4_multiple.json
      - cache://bfcl/BFCL_v4_parallel*.json
      - cache://bfcl/BFCL_v4_live_simple.json
      - cache://bfcl/BFCL_v4_live_multiple.json
      - cache://bfcl/BFCL_v4_live_parallel*.json
splits: {test: 1}
canonicalize: {arguments: true, same_name: share, describe: false, mentions: [system, user, descriptions]}
perturbations:
  # In distribution. `--names canonical` then numbers the tools in their new order.
  twins:
    steps: [{add_twins: {max: null, balanced: false}}, shuffle_tools]
    canonicalize: false
suite:
  paper:
    typos: {protect_values: false, at_least_one: false}
    costlier_equivalent: {mentions: []}
output: ../../out/bfcl-heldout
