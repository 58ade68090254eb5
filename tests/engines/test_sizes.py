from kernelcat.engines.sizes import round_up


def test_a_size_is_rounded_up_to_the_next_with_so_many_significant_bits():
    assert [round_up(size, bits=1) for size in (0, 1, 2, 3, 4, 5, 1025)] == [1, 1, 2, 4, 4, 8, 2048]
    assert [round_up(size, bits=3) for size in (0, 7, 8, 9, 15, 1024, 1025)] == [1, 7, 8, 10, 16, 1024, 1280]
