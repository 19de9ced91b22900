# TRIAGE's experiment (arXiv 2610.07043) with Qwen3-4B on DAPO-Math-17k. Not run at this size. Add --out.
# The length limit, the prompt limit and the model's variant are our choices.
# Its other arms: --recipe bf16, --correction none and --correction tis. --exact removes the gap.
model: Qwen/Qwen3-4B
data: hub:BytedTsinghua-SIA/DAPO-Math-17k
recipe: {base: nvfp4, name: nvfp4-mlp-only, bf16_attention: true}
exact: false
correction: triage
reward: dapo
steps: 600
prompts_per_step: 16
group_size: 16
updates_per_rollout: 1
max_prompt_tokens: 2048
max_new_tokens: 8192
temperature: 1
lr: 1e-6
beta1: 0.9
beta2: 0.98
weight_decay: 0.1
max_grad_norm: 1
warmup_steps: 0
decay_steps: 0
reduction: response
prepare: none
