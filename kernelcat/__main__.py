"""`python -m kernelcat`."""

from kernelcat.inventory.cli import main

if __name__ == "__main__":
    main()
