"""How work is executed: tracing, programs, threads, devices, loops and checkpoints."""
