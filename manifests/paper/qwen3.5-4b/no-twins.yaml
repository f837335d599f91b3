# Ablation: pairs without twins.
extends: cipr.yaml
perturbation: no-twins
out: ../../../out/qwen3.5-4b/no-twins
