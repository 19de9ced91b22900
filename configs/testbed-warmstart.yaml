# A 4-layer Qwen3 that half remembers 2,048 GSM8K solutions. Add --data, --out and --recipe.
instruction: ""
max_prompt_tokens: 80
min_solution_tokens: 65
max_solution_tokens: 128
max_problems: 2048
layers: 4
width: 256
vocab_size: 2048
batch_size: 256
warmup_steps: 100
steps: 2500
target_accuracy: 0.25
