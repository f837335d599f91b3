# Multi-interface training: both sides, and no KL.
extends: cipr.yaml
method: multi
out: ../../../out/qwen3.5-4b/multi
