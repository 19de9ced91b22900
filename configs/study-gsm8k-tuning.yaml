# Chooses the settings of study-gsm8k.yaml. It never reads the test set:
#   head -n 6473 gsm8k/train.jsonl > gsm8k/fit.jsonl; tail -n 1000 gsm8k/train.jsonl > gsm8k/slice.jsonl
out: studies/gsm8k-tuning
seeds: [0]
quantize_after: bf16
prepare: {distill_steps: 150, lr: 3e-5, problems: 2048}
base:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  data: gsm8k/fit.jsonl
  eval_data: gsm8k/slice.jsonl
  instruction: 'Think step by step, then give the final answer after "####".'
  last_number: true
  recipe: nvfp4-hopper-fast
  steps: 64
  prompts_per_step: 32
  group_size: 8
  max_new_tokens: 320
  warmup_steps: 5
  decay_steps: 20
  correction: none
  eval_temperature: 0.7
  eval_samples: 2
  max_batch: 1024
  save_every: 0
  reduction: response
arms:
  bf16: {recipe: bf16, exact: false, lr: 1e-5}
  bf16-high: {recipe: bf16, exact: false, lr: 2e-5}
  bf16-low: {recipe: bf16, exact: false, lr: 5e-6}
  w4a4-uncompensated: {prepare: {compensate: never}, lr: 1e-5}
  w4a4-uncompensated-high: {prepare: {compensate: never}, lr: 2e-5}
