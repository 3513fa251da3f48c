import random

from export import fuzzing


def test_the_shape_parser():
    for seed in range(500):
        fuzzing.try_a_shape(random.Random(seed))


def test_the_file_reader():
    blob = fuzzing.sample_file()
    for seed in range(300):
        fuzzing.try_a_file(random.Random(seed), blob)
