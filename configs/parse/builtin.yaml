# Parse English text with the built-in dependency parser.
# parser.model=RUN selects a model of the dependency task instead.
text: {layout: auto}
