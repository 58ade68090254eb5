from kernelcat.testing import Suite, specs_of


class TestExample(Suite):
    specs = specs_of("example")
