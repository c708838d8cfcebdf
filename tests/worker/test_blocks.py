"""Where a long product is cut."""

from tensorbroker_worker.backends.blocks import axis_to_cut


def test_a_long_product_is_not_cut_between_the_callers_of_one_weight():
    block = [16, 2, 3072, 3072]
    assert axis_to_cut(block, (16, 2, 3072), (3072, 3072)) == 2
    assert axis_to_cut(block, (16, 2, 3072), (16, 3072, 3072)) == 0
    assert axis_to_cut([4096, 2, 3072, 3072], (4096, 2, 3072), (1, 3072, 3072)) == 0
    assert axis_to_cut([16, 3072, 2, 3072], (3072, 3072), (16, 3072, 2)) == 1
