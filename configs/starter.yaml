# yaml-language-server: $schema=SCHEMA_FILE
# As it stands, this recipe pretrains a toy on built-in text, with nothing to download. Put in your own data and sizes.
# Counts may be written 30B, 3e10 or 30_000, and shares 0.75 or 75%. Relative paths start at this file's folder.

name: RUN_NAME
store: tokenloom-store  # A folder, or s3://bucket/prefix with credentials in the environment.

# The pretraining data, stored as shards that hold each source's share to the token.
mixture:
  total_tokens: 300K  # NanoCoder has 30B. `all` takes the most that the sources allow.
  seq_len: 128  # Tokens in a row, and the model's context. NanoCoder has 2048.
  holdout: 10%  # Of the tokens, kept for validation. 0.1% is enough for a real run.
  tokenizer: {train: {vocab_size: 2048}}  # Or {load: FILE_OR_HUB_ID}. NanoCoder has 32768.
  sources:
    code:
      share: 75%
      kind: repository  # A record has `repo_path` and `files`.
      fim_rate: 50%  # Of the files, rearranged for fill-in-the-middle.
      dataset: {files: "quickstart://stdlib.parquet"}  # Or your checkouts, {folders: repos/*}, or {hub: ORG/NAME}.
      # `tokenloom audit` shows what filters drop. Some that suit checkouts:
      # filters: {drop_vendored: true, drop_generated: true, quality: true, near_duplicates: 0.8}
    web:
      share: 25%
      kind: text  # A record has `text`.
      dataset: {files: "quickstart://prose.jsonl"}  # Or your own, such as {files: pages/*.jsonl} or {folders: docs}.

# NanoCoder has 12 layers of width 768. To start from a trained model: {load: FOLDER_OR_HUB_ID}.
model: {layers: 3, width: 128, heads: 4}

# The batch, the learning rates and their schedule follow from the sizes above. `tokenloom plan` shows them.
pretrain:
  checkpoint_every: 100

# An absent stage is skipped. To add one, remove the `# ` before its lines.

## Conversations: `messages`, ShareGPT, Alpaca, or `prompt` and `completion`.
# sft:
#   dataset: {files: "quickstart://chats.jsonl"}
#   epochs: 3
#   batch_rows: 8

## Problems with tests or answers, in the layout of HumanEval, MBPP, APPS or GSM8K.
# rl:
#   dataset: {files: "quickstart://problems.jsonl"}
#   batches: 16
#   groups: 8  # Problems in a batch.
#   group_size: 8  # Samples of each.
#   max_new_tokens: 24

## Images with captions, and then conversations about images. These need the extra `vision`, and longer rows.
# vlm:
#   dataset: {files: captions.jsonl}
# vlm_sft:
#   dataset: {files: llava_instruct.json, image_folder: images}
