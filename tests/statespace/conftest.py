from tests.statespace.quick import unoptimised  # noqa: F401
