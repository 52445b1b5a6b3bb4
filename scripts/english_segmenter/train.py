"""Train the English segmenter. distsyn/models/english/README.md has the command."""

import argparse
from pathlib import Path

from distsyn.models.segmenter.training import train_segmenter
from scripts.english_segmenter.corpora import build_training_set, read_plain_prose, read_treebank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ewt", type=Path, required=True, help="The training file of UD English EWT.")
    parser.add_argument("--craft", type=Path, required=True, help="A directory with CRAFT's training .conllu files.")
    parser.add_argument("--spoken", type=Path, required=True, help="The training file of UD English ESLSpok.")
    parser.add_argument("--prose", type=Path, required=True, help="Edited raw text, such as Wikipedia articles.")
    parser.add_argument("--out", type=Path, required=True, help="The model directory to write the segmenter to.")
    arguments = parser.parse_args()
    ewt, craft, spoken = map(read_treebank, (arguments.ewt, arguments.craft, arguments.spoken))
    segmenter = train_segmenter(build_training_set(ewt, craft, spoken, read_plain_prose(arguments.prose)))
    arguments.out.mkdir(parents=True, exist_ok=True)
    segmenter.save_to_directory(arguments.out)


if __name__ == "__main__":
    main()
