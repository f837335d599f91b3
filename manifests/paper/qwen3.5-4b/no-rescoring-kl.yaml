# Ablation: the rollout KL alone.
extends: cipr.yaml
rescoring_weight: 0
out: ../../../out/qwen3.5-4b/no-rescoring-kl
