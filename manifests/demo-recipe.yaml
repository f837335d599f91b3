# A few steps, to see the whole path work on a laptop.
data: ../out/demo
model: HuggingFaceTB/SmolLM2-135M-Instruct
out: ../out/demo-model
overwrite: true
max_steps: 10
batch_size: 2
learning_rate: 1e-4
validation_size: 8
