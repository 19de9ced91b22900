# The start of granite-gsm8k.yaml: Granite's 1B mixture of experts, distilled into an adapter over its 4-bit base.
model: ibm-granite/granite-3.1-1b-a400m-instruct
data: gsm8k/train.jsonl
out: runs/granite-prepared
instruction: 'Think step by step, then give the final answer after "####".'
recipe: nvfp4-hopper-w4a8
lora_rank: 16
problems: 2048
max_new_tokens: 320
distill_steps: 64
compensate: never
