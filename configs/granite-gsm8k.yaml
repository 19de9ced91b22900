# RL with adapters, after `fp4rl prepare --config configs/granite-gsm8k-prepare.yaml`. No setting was tuned for this model.
model: runs/granite-prepared
data: gsm8k/train.jsonl
eval_data: gsm8k/test.jsonl
out: runs/granite
instruction: 'Think step by step, then give the final answer after "####".'
last_number: true
recipe: nvfp4-hopper-w4a8
steps: 48
prompts_per_step: 32
group_size: 8
max_new_tokens: 320
lr: 1e-4
warmup_steps: 5
decay_steps: 15
eval_temperature: 0
max_batch: 1024
save_every: 0
reduction: response
