# SmolLM2-135M-Instruct learns from MBPP's training problems: a teacher's answers that pass, and then RL.
# Run copies of mbpp*.yaml beside mbpp.jsonl and HumanEvalPlus-OriginFmt.jsonl.gz, as docs/benchmarks.md says.
name: mbpp
model: {load: HuggingFaceTB/SmolLM2-135M-Instruct}

sample:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  dataset: {files: mbpp.jsonl, where: {task_id: {min: 511, max: 974}}}
  samples: 6
  keep: 3
  max_new_tokens: 128
  ranks: 2
  threads: 1

sft:
  dataset: {from: sample}
  epochs: 1
  seq_len: 512
  batch_rows: 4
  warmup: 0.1
  holdout: 0
  threads: 1

rl:
  dataset: {from: sample}
  prefill: "```python\n"
  stop: ["```"]
  max_new_tokens: 128
  temperature: 0.8
  max_lag: 0
  groups: 16
  batches: 48
  holdout: 0.2
  eval_every: 16
  threads: 1

evaluate:  # Every stage leaves out these problems and their close variants.
  sets:
    mbpp: {files: mbpp.jsonl, task_ids: [11, 510]}
    humaneval_plus: {files: HumanEvalPlus-OriginFmt.jsonl.gz}
