"""For orbax and flax, which import it."""
