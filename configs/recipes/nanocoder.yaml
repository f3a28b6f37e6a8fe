# NanoCoder: 124M parameters and 25M of input embeddings, pretrained on 22.5B tokens of code and 7.5B of educational web text.
name: nanocoder

mixture:
  name: code-web-30b
  total_tokens: 30_000_000_000
  seq_len: 2048
  shard_rows: 32768
  holdout: 0.001
  tokenizer: {train: {vocab_size: 32768}}
  sources:
    stack_v3:
      share: 0.75
      kind: repository
      fim_rate: 0.5
      dataset: {hub: HuggingFaceCode/stack-v3-train}
    fineweb_edu:
      share: 0.25
      kind: text
      dataset: {hub: HuggingFaceFW/fineweb-edu, config: sample-100BT}

model: {layers: 12, width: 768, heads: 12, ffn_width: 2560}

pretrain:
  keep_every: 15000  # the first of these is just before the decay, and so the one to branch from
  checkpoint_every: 1000

evaluate:
  sets:  # the default ones, named here so that one of them can be changed or removed
    humaneval: {hub: openai/openai_humaneval}
    mbpp: {hub: google-research-datasets/mbpp, config: full, task_ids: [11, 510]}
