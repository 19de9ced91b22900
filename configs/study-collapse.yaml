# The recipe for a collapse in arXiv 2609.20807, on a task that a 360M model can do. The noise is the only gap.
out: studies/collapse
seeds: [0]
quantize_after: bf16
base:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  data: arithmetic:4925-5074
  eval_data: arithmetic:4925-5074:test
  recipe: bf16
  steps: 300
  prompts_per_step: 64
  group_size: 8
  max_new_tokens: 32
  optimizer: sgd
  # Their rate is 0.01, for rewards of -1 and 1. Ours are 0 and 1.
  lr: 0.02
  weight_decay: 0
  max_grad_norm: 0
  scale_advantages: false
  correction: none
  max_batch: 512
  save_every: 0
  warmup_steps: 0
  decay_steps: 0
  reduction: response
arms:
  bf16: {}
  # Each name ends in its noise, in percent. The published noise is the first.
  none-2: {sampler_noise: 0.02}
  none-5: {sampler_noise: 0.05}
  none-10: {sampler_noise: 0.1}
  tis-10: {sampler_noise: 0.1, correction: tis}
  triage-10: {sampler_noise: 0.1, correction: triage}
  score-centering-10: {sampler_noise: 0.1, correction: score-centering}
