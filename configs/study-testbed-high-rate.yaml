# The dense testbed at twice its learning rate, where uncorrected W4A4 levels off.
# It starts from the warm start that study-testbed.yaml leaves.
out: runs/study-testbed-high-rate
seeds: [1, 2, 3]
base:
  model: runs/study-testbed/warmstart
  data: runs/study-testbed/warmstart/problems.jsonl
  instruction: ""
  max_new_tokens: 144
  lr: 8e-5
  weight_decay: 0
  steps: 1000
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
  w4a4-none: {}
  w4a4-triage: {correction: triage}
  exact-nvfp4: {exact: true}
