"""Takes the same arguments as `distsyn parse`."""

from _environment import run

if __name__ == "__main__":
    run("parse")
