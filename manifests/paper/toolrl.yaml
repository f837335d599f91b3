# The training data of Tajdini, Kaur and Qi: ToolRL's 3,920 rows. First run: cipr-data fetch toolrl
version: 2
sources:
  - name: toolrl
    path: cache://toolrl/train.parquet
    license: Apache-2.0
    citation: 'Qian et al., "ToolRL: Reward is All Tool Learning Needs", arXiv 2504.13958.'
canonicalize: {arguments: true, same_name: share, describe: false}
perturbations:
  twins: [{add_twins: {max: null, balanced: false}}, relabel, shuffle_tools, shuffle_arguments]
  no-twins: [relabel, shuffle_tools, shuffle_arguments]
  real-names: {steps: [], canonicalize: false}
variants: 15
output: ../../out/toolrl
