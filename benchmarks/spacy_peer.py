"""Prints the CPU seconds that en_core_web_sm takes to tag and parse the JSON list of texts on standard input.

It runs under any Python that has spaCy, so it does not import distsyn. The fastest of three batch sizes counts.
"""

import json
import sys
import time

import spacy

texts = json.load(sys.stdin)
pipeline = spacy.load("en_core_web_sm", enable=["tok2vec", "tagger", "parser"])
list(pipeline.pipe(texts[:50]))  # Warm-up.
durations = []
for batch_size in (32, 128, 512):
    start_time = time.process_time()
    for _ in pipeline.pipe(texts, batch_size=batch_size):
        pass
    durations.append(time.process_time() - start_time)
print(min(durations))
