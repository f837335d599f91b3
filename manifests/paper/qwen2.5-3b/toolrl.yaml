# ToolRL, on the original names.
extends: cipr.yaml
method: standard
perturbation: real-names
out: ../../../out/qwen2.5-3b/toolrl
