# Tools and noise that training never sees. First run: cipr-data fetch rotbench
sources:
  - name: rotbench
    license: Apache-2.0
    citation: >-
      Ye et al., "RoTBench: A Multi-Level Benchmark for Evaluating the Robustness of Large Language
      Models in Tool Learning", arXiv 2401.08326.
    path: cache://rotbench
perturbations: {}
suite: rotbench
output: ../out/study/data/rotbench
