"""`debug_key_reuse`: telling when a random key is used twice."""
