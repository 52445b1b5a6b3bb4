"""Takes the same arguments as `distsyn pretrain`."""

from _environment import run

if __name__ == "__main__":
    run("pretrain")
