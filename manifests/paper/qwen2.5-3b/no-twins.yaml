# Ablation: pairs without twins.
extends: cipr.yaml
perturbation: no-twins
out: ../../../out/qwen2.5-3b/no-twins
