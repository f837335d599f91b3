# What every arm shares. study.mk adds the model, the method, the seed, the learning rate and the KL's weight.
data: ../out/study/data
notation: compact
lora_rank: 0
freeze_layers: 15
precision: fp32
batch_size: 4
epochs: 1
warmup_steps: 10
schedule: linear
validation_size: 0  # cipr-eval measures the finished model on all of that split
resume: true
