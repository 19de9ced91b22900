# The stability study on a small mixture of experts. Its accuracy is recall of the training problems. Add --data.
out: runs/study-testbed-moe
seeds: [1, 2, 3]
warmstart:
  recipe: nvfp4
  instruction: ""
  max_prompt_tokens: 80
  min_solution_tokens: 65
  max_solution_tokens: 96
  max_problems: 1024
  batch_size: 256
  warmup_steps: 100
  steps: 2500
  target_accuracy: 0.25
  layers: 2
  experts: 8
base:
  instruction: ""
  max_new_tokens: 112
  lr: 4e-5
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
  w4a4-triage-replay: {correction: triage, routing_replay: true}
  exact-nvfp4: {exact: true}
