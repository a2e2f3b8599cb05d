"""One module per file format, each a Reader or a Writer."""
