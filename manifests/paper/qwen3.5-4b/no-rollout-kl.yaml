# Ablation: the rescoring KL alone.
extends: cipr.yaml
rollout_weight: 0
out: ../../../out/qwen3.5-4b/no-rollout-kl
