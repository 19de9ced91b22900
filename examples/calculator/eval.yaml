data: runs/calculator/test.jsonl
tools: examples/calculator/task.py
max_turns: 2
last_number: true
max_new_tokens: 40
temperature: 0
