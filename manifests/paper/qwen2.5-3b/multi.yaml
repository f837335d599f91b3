# Multi-interface training: both sides, and no KL.
extends: cipr.yaml
method: multi
out: ../../../out/qwen2.5-3b/multi
