# Whether RL can learn at all: the 16 training problems of MBPP with the shortest solutions, each posed six times.
name: overfit
model: {load: HuggingFaceTB/SmolLM2-135M-Instruct}

rl:
  dataset:
    files: mbpp.jsonl
    where: {task_id: [609, 624, 641, 679, 716, 792, 805, 814, 835, 847, 858, 893, 945, 948, 959, 968]}
  prefill: "```python\n"
  stop: ["```"]
  max_new_tokens: 64
  temperature: 0.8
  groups: 8
  batches: 12
  max_lag: 0
  retire_after: 0
  unsolved_rate: 1
  holdout: 0
