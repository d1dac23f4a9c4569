"""`python -m tokenloom` runs the command line."""

from tokenloom.cli import main

main()
