# What the paper's two settings share. A value marked "guessed" is not one that we could confirm.
data: ../../out/toolrl
perturbation: twins
algorithm: grpo
method: cipr
reward: toolrl
thinking: on
epochs: 15
minibatch_size: 128
group_size: 4
lora_rank: 0
hold_out: 0
learning_rate: 1e-6
warmup_steps: 0
schedule: constant
clip: 0.2
entropy_weight: 0.001
reference_weight: 0.001  # guessed: ToolRL puts this term in the reward, and we in the loss
rescoring_weight: 0.02  # guessed: the authors give this and the next as sample settings
rollout_weight: 0.005  # guessed
rescoring_sample: 16
rollout_sample: 16
max_length: 4608
max_new_tokens: 1024
max_dropped: 0.25  # guessed: longer prompts are dropped here, and were cut in the paper
gradient_checkpointing: true
