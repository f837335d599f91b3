# One pass over the demo's pairs. A model that has yet to learn to call wants a high rate, and short prompts.
data: ../out/demo
model: HuggingFaceTB/SmolLM2-135M-Instruct
out: ../out/demo-model
overwrite: true
notation: compact
learning_rate: 2e-3
validation_size: 40
