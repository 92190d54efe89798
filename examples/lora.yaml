# LoRA. If the frozen base does not fit, it is sharded or read from the disk.
#   mlx.launch -n 2 -- sharded_lm.lora -c examples/lora.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/data
adapter_path: out/lora
train: true
fine_tune_type: lora
learning_rate: 1e-4
batch_size: 2
iters: 16
val_batches: 2
steps_per_report: 2
