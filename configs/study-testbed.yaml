# The stability study on the GSM8K testbed. Its accuracy is recall of the training problems. Add --data.
out: runs/study-testbed
seeds: [1, 2, 3]
warmstart:
  recipe: nvfp4
  instruction: ""
  max_prompt_tokens: 80
  min_solution_tokens: 65
  max_solution_tokens: 128
  max_problems: 2048
  batch_size: 256
  warmup_steps: 100
  steps: 2500
  target_accuracy: 0.25
base:
  instruction: ""
  max_new_tokens: 144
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
  w4a4-tis: {correction: tis}
  w4a4-triage: {correction: triage}
  w4a4-icepop: {correction: icepop}
  w4a4-score-centering: {correction: score-centering}
  bf16-learner-none: {recipe: bf16, sampler_recipe: nvfp4}
  bf16-learner-triage: {recipe: bf16, sampler_recipe: nvfp4, correction: triage}
  exact-nvfp4: {exact: true}
  exact-nvfp4-hopper-fast: {recipe: nvfp4-hopper-fast, exact: true}
  # Costlier recipes.
  exact-4over6: {recipe: nvfp4-4over6, exact: true}
  exact-w4a8: {recipe: nvfp4-w4a8, exact: true}
  exact-inner-mlps: {recipe: {base: nvfp4, name: nvfp4-inner-mlps, bf16_attention: true, bf16_last: 1}, exact: true}
