"""`distsyn pipeline`: expands stages, variants and seeds into jobs, and runs them sequentially or on SLURM."""
