# CIPR with both KL terms.
extends: ../grpo.yaml
model: Qwen/Qwen3.5-4B
notation: auto
batch_size: 256
rescore_arguments: true
out: ../../../out/qwen3.5-4b/cipr
