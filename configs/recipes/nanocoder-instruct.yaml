# NanoCoder from the Hub to an RL-tuned model. It keeps the run's name, and so goes on from what `nanocoder` has stored.
# docs/recipes.md gives the sets' licences, and where the settings come from.
extends: nanocoder

sft:
  dataset:
    mix:
      smoltalk: {hub: HuggingFaceTB/smol-smoltalk, skip_bad_records: true}
      self_oss: {hub: bigcode/self-oss-instruct-sc2-exec-filter-50k, skip_bad_records: true}
  overlong: drop
  epochs: 2
  batch_rows: 64
  warmup: 0.1
  holdout: 0.002

rl:
  dataset: {hub: OpenCoder-LLM/opc-sft-stage2, config: educational_instruct, skip_bad_records: true}
  batches: 500
  groups: 32
  group_size: 14
  max_new_tokens: 512
  kl: 0.01
  holdout: 0.005
  eval_every: 100
  reward: {tests: share}

evaluate:
  sets:  # beside HumanEval and MBPP
    humaneval_plus: {hub: evalplus/humanevalplus}
    mbpp_plus: {hub: evalplus/mbppplus}
