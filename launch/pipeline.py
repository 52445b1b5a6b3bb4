"""Takes the same arguments as `distsyn pipeline`."""

from _environment import run

if __name__ == "__main__":
    run("pipeline")
