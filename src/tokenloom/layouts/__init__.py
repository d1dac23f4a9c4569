"""One module a layout: integers in, spans out."""
