# study-dapo.yaml at the size of TRIAGE's experiment, with that paper's optimizer. Not run at this size.
# The length limit, the prompt limit and the model's variant are our choices.
out: studies/dapo-qwen3-4b
seeds: [0]
quantize_after: bf16
final:
  greedy: false
  bf16: false
  # One format for all five sets.
  instruction: 'Think step by step, and put the final answer in \boxed{}.'
base:
  model: Qwen/Qwen3-4B
  data: hub:BytedTsinghua-SIA/DAPO-Math-17k
  eval_data:
    - hub:HuggingFaceH4/aime_2024@train
    - hub:math-ai/aime25@test
    - hub:math-ai/amc23@test
    - hub:HuggingFaceH4/MATH-500@test
    - hub:openai/gsm8k:main@test
  eval_temperature: 0.7
  eval_samples: 6
  steps: 600
  prompts_per_step: 16
  group_size: 16
  max_prompt_tokens: 2048
  max_new_tokens: 8192
  lr: 1e-6
  beta1: 0.9
  beta2: 0.98
  weight_decay: 0.1
  warmup_steps: 0
  decay_steps: 0
  reduction: response
arms:
  bf16: {recipe: bf16, exact: false, correction: none}
  published: {recipe: bf16, exact: false, steps: 0}
  w4a8: {prepare: auto}
  mixed: {recipe: nvfp4-mixed, static_scales: true, prepare: full}
  # The paper's own arm: W4A4 on the MLPs, with a gap.
  triage: {recipe: {base: nvfp4, name: nvfp4-mlp-only, bf16_attention: true}, exact: false, correction: triage}
