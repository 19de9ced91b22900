model: HuggingFaceTB/SmolLM2-135M-Instruct
recipe: nvfp4-hopper-w4a8
data: runs/calculator/demonstrations.jsonl
out: runs/calculator/start
steps: 10
batch_size: 4
warmup_steps: 2
lr: 5e-5
