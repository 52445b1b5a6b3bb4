"""Reading and storing text: corpora, records, shards, token caches and data order."""
