"""What a pullback's `with_refs` takes and returns, besides refs."""

from mini_jax._transforms.pullback import DidntWant, DontWant, GradRef, GradValue

__all__ = ["DidntWant", "DontWant", "GradRef", "GradValue"]
