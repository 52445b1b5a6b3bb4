# Parse text with Stanza's published English models.
# parser.lang=CODE selects another language, and parser.model=DIRECTORY a directory of Stanza models.
parser:
  kind: stanza
  lang: en
