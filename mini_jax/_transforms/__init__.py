"""The interpreters (JVP, partial evaluation, transposition, batching), and `grad` and `vmap` on top of them."""
