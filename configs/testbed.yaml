# GRPO on the warm start's own problems, so reward measures recall. Add --model, --data, --out and --recipe.
instruction: ""
prompts_per_step: 16
group_size: 16
max_new_tokens: 144
lr: 4e-5
weight_decay: 0
steps: 300
save_every: 0
warmup_steps: 0
decay_steps: 0
reduction: response
prepare: none
