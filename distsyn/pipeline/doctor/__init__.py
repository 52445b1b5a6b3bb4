"""`distsyn doctor`: detects, before submission, the problems that would fail a job hours later."""
