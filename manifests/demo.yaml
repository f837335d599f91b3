# Short model-written conversations in OpenAI's format. Copy this file to build from your own.
sources:
  - path: demo.jsonl
    name: demo
    license: Apache-2.0
splits: {train: 0.85, validation: 0.15}
variants: 2
output: ../out/demo
