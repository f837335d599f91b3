# Template-generated requests in ten small domains. Two are held out, so validation sees only new tools.
sources:
  - name: seen
    synthetic:
      samples: 132
      domains: [banking, devops, food, health, home, media, office, shopping]
      max_tools: 3
      parallel: 0
      no_call: 0
    license: Apache-2.0
  - name: unseen
    synthetic: {samples: 40, domains: [study, travel], max_tools: 3, parallel: 0, no_call: 0}
    license: Apache-2.0
    split: validation
# Easier than the default, which so small a model does not learn in a few minutes: no distractors, and a sentence marks each twin.
perturbations:
  twins: [{add_twins: {swap_rate: 0}}, shuffle_tools, relabel]
output: ../out/demo
