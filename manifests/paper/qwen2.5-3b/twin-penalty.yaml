# Ablation: a penalty in the reward, in place of the KL terms.
extends: cipr.yaml
method: multi  # guessed
twin_penalty: 1  # guessed
out: ../../../out/qwen2.5-3b/twin-penalty
