# Ablation: the rollout KL alone.
extends: cipr.yaml
rescoring_weight: 0
out: ../../../out/qwen2.5-3b/no-rescoring-kl
