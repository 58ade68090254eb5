"""`python -m kernelcat`."""

from kernelcat.inventory.cli.main import main

if __name__ == "__main__":
    main()
