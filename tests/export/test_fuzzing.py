import random

from export import fuzzing


def test_the_shape_parser(scale):
    for seed in range(scale(500, 300_000)):
        fuzzing.try_a_shape(random.Random(seed))


def test_the_file_reader(scale):
    blob = fuzzing.sample_file()
    for seed in range(scale(300, 60_000)):
        fuzzing.try_a_file(random.Random(seed), blob)
