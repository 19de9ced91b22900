# TRIAGE's data and evaluation (arXiv 2610.07043) on a 3B, with train's default settings.
out: studies/dapo
seeds: [0]
quantize_after: bf16
final:
  samples: [6, 6, 6, 2, 2]
  greedy: false
  bf16: false
  # One format for all five sets. GSM8K's prompts would otherwise ask for ####, which SmolLM3 often misplaces.
  instruction: 'Think step by step, and put the final answer in \boxed{}.'
base:
  model: HuggingFaceTB/SmolLM3-3B
  template_options: {enable_thinking: false}
  data: hub:BytedTsinghua-SIA/DAPO-Math-17k
  eval_data:
    - hub:HuggingFaceH4/aime_2024@train
    - hub:math-ai/aime25@test
    - hub:math-ai/amc23@test
    - hub:HuggingFaceH4/MATH-500@test
    - hub:openai/gsm8k:main@test
  eval_temperature: 0.7
  steps: 60
  prompts_per_step: 16
  group_size: 8
  max_new_tokens: 3072
  max_batch: 512
  save_every: 0
arms:
  bf16: {recipe: bf16, exact: false, correction: none}
  published: {recipe: bf16, exact: false, steps: 0}
  w4a8: {prepare: auto}
  mixed: {recipe: nvfp4-mixed, static_scales: true, prepare: full}
  # The model that w4a8 prepares for itself, before any RL.
  w4a8-start:
    recipe: nvfp4-hopper-w4a8
    steps: 0
    prepare: {problems: 512, max_new_tokens: 512, compensate: always, distill_steps: 0}
