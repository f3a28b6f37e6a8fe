"""datatrove's filters, as the rivals of `filters defaults` and `filters duplicates`: `filtering.py NAME FOLDER`.

Words are split at spaces, which is far faster than datatrove's default, spaCy. Imports are local, so that neither
filter's time includes the other's.
"""

import json
import sys
import time
from pathlib import Path

from datatrove.utils.word_tokenizers import WordTokenizer


class Spaces(WordTokenizer):
    def word_tokenize(self, text: str) -> list[str]:
        return text.split()

    def sent_tokenize(self, text: str) -> list[str]:
        return [text]

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return [(0, len(text))]


def deduplicate(folder: Path) -> None:
    """Runs MinHash's four stages from `texts` to `kept`, in two processes, with `near_duplicates: 0.8`'s settings."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.writers import ParquetWriter
    from datatrove.utils.text import TextNormConfig

    plain = TextNormConfig(norm_numbers=False, norm_unicode_diacritics=False)
    config = minhash.MinhashConfig(n_grams=5, num_buckets=16, hashes_per_bucket=8, norm_config=plain)
    texts, signatures, buckets, removed = (f"{folder}/{name}" for name in ("texts", "signatures", "buckets", "removed"))
    stages = [
        ([ParquetReader(texts), minhash.MinhashDedupSignature(signatures, config, language=Spaces())], 2),
        ([minhash.MinhashDedupBuckets(signatures, buckets, config=config)], 16),
        ([minhash.MinhashDedupCluster(buckets, removed, config=config)], 1),
        ([ParquetReader(texts), minhash.MinhashDedupFilter(removed), ParquetWriter(f"{folder}/kept")], 2),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        logs = f"{folder}/logs/{number}"
        LocalPipelineExecutor(pipeline, tasks, workers=min(2, tasks), logging_dir=logs, start_method="fork").run()


def decontaminate(folder: Path) -> None:
    """Prints the CPU seconds and the drops of the n-gram filter, on `texts.json` against `problems.json`.

    Its settings are the defaults, but that the problems' tasks count too.
    """
    import numpy as np
    from datatrove.data import Document
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
    from datatrove.utils.text import ngrams, simplify_text

    config = NGramsDecontConfig()
    texts, problems = (json.loads((folder / f"{name}.json").read_bytes()) for name in ("texts", "problems"))
    judge = NGramsDecontFilter(str(folder), config, language=Spaces())
    # What NGramsDecontIndexer would store with `find_query_ngrams`. It cannot be made without lighteval.
    words = (simplify_text(f"{task} {solution}", config.norm_config).split() for task, solution in problems)
    hashes = {judge.hash_func(" ".join(run)) for each in words for run in ngrams(each, config.n_grams)}
    np.array(list(hashes), config.hash_config.np_descr).tofile(folder / "sets.index.hashes")
    judge.load_index_hashes()
    started = time.process_time()
    dropped = sum(judge.filter(Document(text, str(number))) is not True for number, text in enumerate(texts))
    print(json.dumps([time.process_time() - started, dropped]))


if __name__ == "__main__":
    {"deduplicate": deduplicate, "decontaminate": decontaminate}[sys.argv[1]](Path(sys.argv[2]))
