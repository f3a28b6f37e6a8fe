# Every text stage on two CPU cores in minutes, with nothing to download. The model is a toy.
# Its text is the Python standard library and Python's own documentation. Its SFT and RL problems are generated
# one-line functions, and half of the SFT answers carry a planted bug for RL to mend.
name: quickstart

mixture:
  seed: 3
  total_tokens: 360_000
  seq_len: 128
  shard_rows: 1024
  holdout: 0.1
  unit_bytes: 128K
  workers: 2
  tokenizer: {train: {vocab_size: 2048}}
  sources:
    stdlib:
      share: 0.75
      kind: repository
      fim_rate: 0.5
      fim_span_chars: 160
      fim_line_rate: 0
      dataset: {files: "quickstart://stdlib.parquet"}
    prose:
      share: 0.25
      kind: text
      dataset: {files: "quickstart://prose.jsonl"}

model: {layers: 3, width: 128, heads: 4}

pretrain:
  batch_rows: 8
  checkpoint_every: 100
  eval_every: 100
  eval_rows: 64

sft:
  dataset: {files: "quickstart://chats.jsonl"}
  epochs: 3
  batch_rows: 8
  warmup: 0.05
  holdout: 0.04
  checkpoint_every: 100
  eval_every: 100

rl:
  dataset: {files: "quickstart://problems.jsonl"}
  batches: 16
  groups: 8
  group_size: 8
  max_lag: 2
  max_new_tokens: 24
  holdout: 0.15
  patience: 16

evaluate:
  sets:  # the same kind of problem, with a name for the argument that no stage has seen
    toy: {files: "quickstart://scored.jsonl"}
  prompts: rl
  max_problems: 24
  samples: 4
  k: [1, 4]
  max_new_tokens: 24
  held_out_bytes: 10K
