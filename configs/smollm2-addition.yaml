# SmolLM2-135M-Instruct learns two-digit addition in W4A4 on a CPU. Add --out.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: arithmetic
eval_data: arithmetic:test
recipe: nvfp4
steps: 60
prompts_per_step: 6
group_size: 6
max_new_tokens: 16
temperature: 0.7
lr: 2e-5
save_every: 0
warmup_steps: 0
decay_steps: 0
reduction: response
prepare: none
