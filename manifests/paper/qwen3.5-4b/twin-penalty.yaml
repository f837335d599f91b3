# Ablation: a penalty in the reward, in place of the KL terms.
extends: cipr.yaml
method: multi  # guessed
twin_penalty: 1  # guessed
out: ../../../out/qwen3.5-4b/twin-penalty
