# Ablation: more rollouts, in place of the KL terms.
extends: cipr.yaml
method: multi  # guessed
group_size: 16
out: ../../../out/qwen2.5-3b/sixteen-rollouts
