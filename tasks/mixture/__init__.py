"""From sources to shards: tokenize, plan, assemble."""
