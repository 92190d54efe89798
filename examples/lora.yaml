# LoRA. The frozen base is sharded, and the adapters stay whole on every rank.
#   mlx.launch -n 2 -- sharded_lm.lora -c examples/lora.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/data
adapter_path: out/lora
train: true
fine_tune_type: lora
zero_stage: 3
learning_rate: 1e-4
batch_size: 2
iters: 16
val_batches: 2
steps_per_report: 2
