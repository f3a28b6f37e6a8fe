# SmolLM2-135M-Instruct learns to complete three packages that were published after it.
# Run a copy beside those packages, as docs/benchmarks.md says.
name: autocomplete
model: {load: HuggingFaceTB/SmolLM2-135M-Instruct}

mixture:
  total_tokens: all
  seq_len: 512
  holdout: 10%
  sources:
    code:
      share: 100%
      kind: repository
      dataset: {folders: [packages/smolagents, packages/markitdown, packages/minisweagent]}
      fim_rate: 90%

pretrain: {}

evaluate: {sets: {}}
