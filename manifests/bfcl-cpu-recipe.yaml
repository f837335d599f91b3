# The short pairs of BFCL, which two cores can train on. First run: cipr-data build manifests/bfcl.yaml
data: ../out/bfcl
model: HuggingFaceTB/SmolLM2-135M-Instruct
out: ../out/bfcl-model
max_length: 512
max_dropped: 1
max_steps: 40
batch_size: 4
learning_rate: 1e-4
