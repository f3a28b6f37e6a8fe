# The measure of mbpp.yaml's models: four samples of each test problem. Without solutions, no bits per byte are measured.
name: mbpp-sampled
model: {load: HuggingFaceTB/SmolLM2-135M-Instruct}
evaluate:
  models: [loaded, mbpp/sft, mbpp/rl]
  sets:
    mbpp: {files: mbpp.jsonl, task_ids: [11, 510], columns: {unused: [code]}}
  samples: 4
  k: [1, 4]
  temperature: 0.8
  max_new_tokens: 192
  threads: 1
