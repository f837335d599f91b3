# Ablation: more rollouts, in place of the KL terms.
extends: cipr.yaml
method: multi  # guessed
group_size: 16
out: ../../../out/qwen3.5-4b/sixteen-rollouts
