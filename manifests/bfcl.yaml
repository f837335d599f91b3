# The ten single-turn BFCL categories that have answers. First run: cipr-data fetch bfcl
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
splits: {train: 0.8, validation: 0.05, test: 0.15}
output: ../out/bfcl
