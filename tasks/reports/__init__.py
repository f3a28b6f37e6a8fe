"""What is shown to people: the summary, the plan, previews, comparisons, model cards and curves."""
