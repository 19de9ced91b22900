# SmolLM2-135M-Instruct on two-digit addition, judged on held-out sums. Runs on a CPU.
out: runs/study-smollm2
seeds: [1, 2]
base:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: arithmetic
  eval_data: arithmetic:test
  steps: 40
  prompts_per_step: 6
  group_size: 6
  max_new_tokens: 16
  temperature: 0.7
  lr: 2e-5
  correction: none
  save_every: 0
  save_rollouts: true
  recipe: nvfp4
  warmup_steps: 0
  decay_steps: 0
  reduction: response
arms:
  bf16: {recipe: bf16, exact: false}
  w4a4-uncorrected: {recipe: nvfp4, exact: false}
  w4a4-exact: {recipe: nvfp4}
  # Costlier recipes. The first keeps in BF16 what `mismatch --sensitive` ranks highest.
  w4a4-sensitive-exact: {recipe: {base: nvfp4, name: nvfp4-inner-mlps, bf16_attention: true, bf16_last: 1}}
  w4a4-4over6-exact: {recipe: nvfp4-4over6}
  w4a8-exact: {recipe: nvfp4-w4a8}
