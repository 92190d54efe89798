# LoRA on a 4-bit base. On each machine, first:
#   mlx_lm.convert --hf-path HuggingFaceTB/SmolLM2-135M-Instruct -q --mlx-path out/4bit
# Then:
#   mlx.launch -n 2 -- sharded_lm.lora -c examples/qlora.yaml
model: out/4bit
data: examples/data
adapter_path: out/qlora
train: true
fine_tune_type: lora
grad_checkpoint: true
learning_rate: 1e-4
batch_size: 2
iters: 16
val_batches: 2
steps_per_report: 2
