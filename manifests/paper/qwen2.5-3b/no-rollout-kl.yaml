# Ablation: the rescoring KL alone.
extends: cipr.yaml
rollout_weight: 0
out: ../../../out/qwen2.5-3b/no-rollout-kl
