# yaml-language-server: $schema=SCHEMA_FILE
# Continues a small model on your own code, so that it completes lines in an editor. Put your checkouts in repos/.

name: RUN_NAME
model: {load: Qwen/Qwen2.5-Coder-0.5B}  # Keep to a code model that knows fill-in-the-middle. A short run does not teach it.

mixture:
  total_tokens: all  # Or a count, such as 300K. By estimate, one CPU core trains on 35 tokens a second.
  seq_len: 512
  holdout: 10%  # Of each checkout's files. They are scored, and never trained on.
  sources:
    code:
      share: 100%
      kind: repository
      dataset: {folders: repos/*}
      fim_rate: 90%  # Of the files, rearranged for fill-in-the-middle.
      filters: {drop_vendored: true, drop_generated: true}
      # held_out: [billing]  # To score whole checkouts instead.

pretrain: {}

# Scores the loaded model and the trained one on the held-out code.
evaluate: {sets: {}, held_out_bytes: 150K}
