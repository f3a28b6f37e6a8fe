# The greedy scores of mbpp.yaml's first and last model.
name: mbpp-greedy
model: {load: HuggingFaceTB/SmolLM2-135M-Instruct}
evaluate:
  models: [loaded, mbpp/rl]
  sets:
    mbpp: {files: mbpp.jsonl, task_ids: [11, 510], columns: {unused: [code]}}
    humaneval_plus: {files: HumanEvalPlus-OriginFmt.jsonl.gz, columns: {unused: [canonical_solution]}}
  max_new_tokens: 192
  infill: false
  threads: 1
