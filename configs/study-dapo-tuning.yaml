# Chooses BF16's rate for study-dapo.yaml, from the two that W4A8 tried. It never reads a test set.
# Its files are rows of DAPO-Math-17k:
#   rows = pyarrow.parquet.read_table("dapo/dapo-math-17k.parquet")
#   pyarrow.parquet.write_table(rows[:4000], "dapo/fit.parquet")
#   pyarrow.parquet.write_table(rows[17405:17917], "dapo/held-out.parquet")
out: studies/dapo-tuning
seeds: [0]
quantize_after: bf16
final: {greedy: false}
base:
  model: HuggingFaceTB/SmolLM3-3B
  template_options: {enable_thinking: false}
  data: dapo/fit.parquet
  eval_data: dapo/held-out.parquet
  eval_samples: 2
  eval_temperature: 0.6
  recipe: bf16
  exact: false
  correction: none
  steps: 20
  warmup_steps: 5
  decay_steps: 0
  prompts_per_step: 16
  group_size: 8
  max_new_tokens: 1536
  max_batch: 1024
  save_every: 0
arms:
  bf16: {lr: 3e-6}
  bf16-high: {lr: 1e-5}
  published: {steps: 0}
