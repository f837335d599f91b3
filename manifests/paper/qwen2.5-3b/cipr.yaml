# CIPR with both KL terms.
extends: ../grpo.yaml
model: Qwen/Qwen2.5-3B-Instruct
notation: toolrl
batch_size: 512
out: ../../../out/qwen2.5-3b/cipr
