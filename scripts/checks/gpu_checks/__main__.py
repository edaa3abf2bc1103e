"""Runs the command, which is in a module of its own so that worker processes can import what they are sent."""

from .command import main

if __name__ == "__main__":
    main()
