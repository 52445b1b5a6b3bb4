"""Runs jobs on Ray actors. The caller supplies the jobs and a worker factory; nothing here imports distsyn."""
