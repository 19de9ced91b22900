# The settings were chosen by study-gsm8k-tuning.yaml, which never reads the test set.
out: studies/gsm8k
seeds: [0, 1, 2]
quantize_after: nvfp4-hopper-fast
prepare: {lr: 1e-5, save_every: 0}
base:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  data: gsm8k/train.jsonl
  eval_data: gsm8k/test.jsonl
  instruction: 'Think step by step, then give the final answer after "####".'
  last_number: true
  recipe: nvfp4-hopper-fast
  steps: 64
  prompts_per_step: 32
  group_size: 8
  max_new_tokens: 320
  lr: 1e-5
  warmup_steps: 5
  decay_steps: 20
  correction: none
  eval_temperature: 0.7
  eval_samples: 2
  max_batch: 1024
  save_every: 0
  reduction: response
arms:
  bf16: {recipe: bf16, exact: false}
  w4a4: {prepare: true}
  w4a8: {prepare: true, recipe: nvfp4-hopper-w4a8}
  kv4: {seeds: [0], prepare: true, recipe: nvfp4-hopper-kv4}
  w4a8-lora: {seeds: [0], prepare: true, recipe: nvfp4-hopper-w4a8, lora_rank: 16, lr: 1e-4}
  w4a4-unprepared: {seeds: [0]}
  inexact-none: {seeds: [0], prepare: true, exact: false}
  inexact-triage: {seeds: [0], prepare: true, exact: false, correction: triage}
  # The collapse and its controls, for 200 steps.
  bf16-long: &long {seeds: [0, 1], recipe: bf16, exact: false, steps: 200, compare_with: bf16-long}
  bf16-learner-none: &bf16-learner
    {<<: *long, prepare: true, sampler_recipe: nvfp4-hopper-fast}
  bf16-learner-tis: {<<: *bf16-learner, seeds: [0], correction: tis}
  bf16-learner-triage: {<<: *bf16-learner, correction: triage}
  inexact-long: {seeds: [0], prepare: true, exact: false, steps: 200, compare_with: bf16-long}
  w4a4-long: {seeds: [0, 1], prepare: true, steps: 200, compare_with: bf16-long}
  w4a8-long: {seeds: [0], prepare: true, recipe: nvfp4-hopper-w4a8, steps: 200, compare_with: bf16-long}
  # Tries at closing W4A4's distance from BF16. All are to be reported, and none chooses a setting.
  on-policy-no-rl: {seeds: [0], prepare: true, teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct, reward: none, steps: 32}
  w4a4-teacher: {seeds: [0], prepare: true, teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct, teacher_weight: 0.1}
  w4a4-spared:
    seeds: [0]
    prepare: true
    # The eight projections that `prepare` found costliest.
    recipe:
      base: nvfp4-hopper-fast
      overrides:
        layers.23.mlp.*: fp8
        layers.1[012357].self_attn.[qkv]_proj: fp8
