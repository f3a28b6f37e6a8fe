# NanoCoder for Python: 30B tokens of selected files, model-written exercises and web text, and then SFT and RL.
# The model's size, the training, RL and the evaluation are those of `nanocoder-instruct`.
# docs/recipes.md gives the sets' licences, the source of each choice, and what is unconfirmed.
extends: nanocoder-instruct
name: nanocoder-python

mixture:
  name: python-30b
  total_tokens: null  # the phases give it
  phases:
    - {tokens: 24B}
    - {tokens: 6B, shares: {fineweb_edu: 10%, python: 35%, exercises: 55%}}
  sources:
    stack_v3: null
    fineweb_edu:
      share: 15%
      filters: {drop_duplicates: true}  # a page can recur in several crawls
    python:
      share: 50%
      kind: file
      fim_rate: 0.5
      dataset:
        hub: openbmb/UltraData-Stack-v3-L2
        path: data/UltraData-Stack-v3-L2/python/*.parquet
        where: {source_meta.file_meta.is_vendor: false}
      filters: {drop_duplicates: true}
    exercises:
      share: 35%
      dataset:
        hub: openbmb/UltraData-Code
        path: data/UltraData-Code-L3/py/*.parquet
        text: "{content}"  # the task and its solution, without the analysis and the unverified tests

model: {kv_heads: 4, ffn_width: 2880}  # as many FLOPs, and a third of the KV cache

sft:
  dataset:
    mix:
      self_oss: null  # nearly all of it is in smoltalk
      verified:
        hub: nvidia/OpenCodeInstruct
        where: {average_test_score: 1}
        max_records: 1M
        skip_bad_records: true
