"""Runs the command. It is apart, so that worker processes can import what they are sent."""

from .command import main

if __name__ == "__main__":
    main()
