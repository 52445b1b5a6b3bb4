"""`distsyn questions`: build a cloze dataset from a bank, generate one from text, or mine text for errors."""
