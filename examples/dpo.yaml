# DPO on a few dozen made-up pairs, which prefer an answer with no preamble.
#   sharded_lm.lora -c examples/dpo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/pairs
adapter_path: out/dpo
objective: dpo
train: true
test: true
learning_rate: 2e-5
batch_size: 4
epochs: 1
steps_per_report: 2
