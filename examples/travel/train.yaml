model: HuggingFaceTB/SmolLM2-135M-Instruct
recipe: nvfp4-hopper-w4a8
data: runs/travel/train.jsonl
eval_data: runs/travel/test.jsonl
out: runs/travel/run
system_prompt: You answer questions about a story.
reward: [examples/travel/task.py:right_place, examples/travel/task.py:one_word]
reward_weights: [1, 0.5]
steps: 30
prompts_per_step: 8
group_size: 8
max_new_tokens: 12
lr: 2e-5
# The settings that the results in ../README.md were measured with.
prepare: none
reduction: response
warmup_steps: 0
decay_steps: 0
