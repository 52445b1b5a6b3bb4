from distsyn.cli import main

main()
