# What autocomplete.yaml's model forgot of other code.
name: autocomplete-forgetting
model: {load: HuggingFaceTB/SmolLM2-135M-Instruct}
evaluate:
  models: [loaded, autocomplete/pretrain]
  sets: {humaneval: {files: HumanEval.jsonl.gz}}
  samples: 0
