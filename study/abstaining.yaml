# Requests that the tool on offer cannot answer. Training has none. First run: cipr-data fetch bfcl
sources:
  - name: bfcl
    license: Apache-2.0
    path: cache://bfcl/BFCL_v4_irrelevance.json
perturbations:
  typos: {steps: [typos], group: typos, canonicalize: false}
output: ../out/study/data/abstaining
