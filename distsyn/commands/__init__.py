"""Commands that are not stages: download, export, init, inspect and plot."""
