model: runs/calculator/start
recipe: nvfp4-hopper-w4a8
data: runs/calculator/train.jsonl
out: runs/calculator/run
tools: examples/calculator/task.py
max_turns: 2
last_number: true
steps: 6
prompts_per_step: 6
group_size: 6
max_new_tokens: 40
lr: 2e-5
# The loss that the results in ../README.md were measured with.
reduction: response
