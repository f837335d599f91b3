# Short BFCL items, split by tool, with every other default. First run: cipr-data fetch bfcl
sources:
  - name: bfcl
    license: Apache-2.0
    citation: >-
      Patil et al., "The Berkeley Function Calling Leaderboard (BFCL): From Tool Use to Agentic
      Evaluation of Large Language Models", ICML 2025.
    path:
      - cache://bfcl/BFCL_v4_simple_python.json
      - cache://bfcl/BFCL_v4_multiple.json
      - cache://bfcl/BFCL_v4_live_simple.json
      - cache://bfcl/BFCL_v4_live_multiple.json
    # Lengths are in characters of JSON.
    where: >-
      len(function) <= 3
      and list_max(list_transform(function, lambda tool: length(tool))) <= 750
      and length(question[1]) <= 230
# `spare` is left unused, so that one core trains in under an hour.
splits: {train: 0.27, spare: 0.33, validation: 0.18, test: 0.22}
split_by: tool
output: ../out/bfcl-short
