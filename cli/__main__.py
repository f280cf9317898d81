"""The entry point for `python -m sennit.cli`."""

from . import main

if __name__ == "__main__":
    main(prog_name="sennit")
