# The dense testbed's arms with a BF16 learner, for twice as many steps and on fresh seeds.
# It starts from the warm start that study-testbed.yaml leaves.
out: runs/study-testbed-long
seeds: [4, 5, 6]
base:
  model: runs/study-testbed/warmstart
  data: runs/study-testbed/warmstart/problems.jsonl
  instruction: ""
  max_new_tokens: 144
  lr: 4e-5
  weight_decay: 0
  steps: 2000
  reduction: response
  correction: none
  exact: false
  eval_temperature: 1
  eval_samples: 4
  save_every: 200
  recipe: nvfp4
  warmup_steps: 0
  decay_steps: 0
  prompts_per_step: 16
  group_size: 16
arms:
  bf16: {recipe: bf16}
  bf16-learner-none: {recipe: bf16, sampler_recipe: nvfp4}
  bf16-learner-triage: {recipe: bf16, sampler_recipe: nvfp4, correction: triage}
