"""Linear algebra on paths: small matrices for each step, and recursions over them."""
