# Full fine-tuning of all 30 blocks. The demo runs this job.
#   mlx.launch -n 2 -- sharded_lm.lora -c examples/full.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/data
adapter_path: out/full
train: true
fine_tune_type: full
num_layers: -1
optimizer: adamw
learning_rate: 5e-5
batch_size: 2
iters: 16
val_batches: 2
steps_per_report: 2
