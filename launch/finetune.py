"""Takes the same arguments as `distsyn finetune`."""

from _environment import run

if __name__ == "__main__":
    run("finetune")
