"""Two small libraries, for networks (`stax`) and for training them (`optimizers`), that are meant to be read."""

from mini_jax.example_libraries import optimizers, stax
